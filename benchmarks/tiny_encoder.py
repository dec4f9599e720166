"""A small BERT with random weights, so that no test needs a download."""

import string
from pathlib import Path

import torch


def build(folder: Path, words: int = 2000) -> Path:
    """Save it as transformers does. It knows the generated data's words, and spells any other."""
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    tokens += [f"w{number}" for number in range(words)]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(tokens), max_position_embeddings=64, **sizes)).save_pretrained(folder)
    BertTokenizer({token: number for number, token in enumerate(tokens)}, model_max_length=64).save_pretrained(folder)
    return folder
