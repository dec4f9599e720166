"""Changes under the libraries that run a script's loop: in their words, and with the same weights."""

import json

import pytest
import torch
from helpers import command

pytestmark = pytest.mark.slow

GPT2 = """\
import sys, torch, transformers
torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, n_embd=64, n_head=2, vocab_size=100))
batches = torch.randint(100, (3, 8, 128))
"""
LAYERS = """\
import sys, torch
from torch import nn
torch.manual_seed(0)
block = lambda: nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Dropout(), nn.Linear(256, 64))
model, batches = nn.ModuleList(block() for _ in range(4)), torch.randn(3, 1024, 64)
"""
LOOP = """\
optimizer = torch.optim.AdamW(model.cuda().parameters())
for ids in batches.cuda():
    model(input_ids=ids, labels=ids).loss.backward()  # checkpointing, bf16
    optimizer.step()
    optimizer.zero_grad()
"""
SAVE = "torch.save({name: value.cpu() for name, value in model.state_dict().items()}, sys.argv[1])\n"

# The package that each needs, its source with a mark where each edit goes, and what the edits must say.
SCRIPTS = {
    "Trainer": ("accelerate", GPT2 + """\
options = transformers.TrainingArguments("out", save_strategy="no", max_steps=3)  # checkpointing, bf16, adafactor
rows = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1)]
transformers.Trainer(model, options, train_dataset=rows).train()
""", {"checkpointing": "gradient_checkpointing=True", "bf16": "bf16=True", "adafactor": 'optim="adafactor"'}),
    "peft": ("peft", GPT2 + """\
import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1))
""" + LOOP, {"checkpointing": "gradient_checkpointing_enable()"}),
    "transformers in eval mode": ("transformers", GPT2 + "model.eval()\n" + LOOP, {"checkpointing": "use_cache"}),
    "accelerate": ("accelerate", LAYERS + """\
import accelerate
accelerator = accelerate.Accelerator()  # bf16
model = nn.Sequential(*model)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for batch in batches:
    accelerator.backward(model(batch.to(accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
""", {"bf16": 'mixed_precision="bf16"'}),
    "Lightning": ("pytorch_lightning", LAYERS + """\
import pytorch_lightning as pl
class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = model
    def training_step(self, x):
        for block in self.blocks:
            x = block(x)  # checkpointing
        return x.square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())  # single_tensor_step
trainer = pl.Trainer(accelerator="gpu", max_epochs=1, logger=False, enable_checkpointing=False)  # bf16
trainer.fit(Task(), torch.utils.data.DataLoader(batches.flatten(0, 1), 1024))
""", {"checkpointing": "checkpoint(block", "bf16": 'precision="bf16-mixed"', "single_tensor_step": "foreach=False"}),
}  # fmt: skip


def check(folder, name, *flags, weights="unused.pt"):
    package, source, _ = SCRIPTS[name]
    pytest.importorskip(package)
    (folder / "train.py").write_text(source + SAVE)
    options = "--budget", "1GiB", "--json", "report.json", *flags
    done = command("-m", "oomkit", "check", *options, "train.py", weights, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "report.json").read_text())["memory"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_edit_is_in_the_librarys_words_and_at_its_line(tmp_path, name):
    _, source, edits = SCRIPTS[name]
    notes = check(tmp_path, name, "--with", ",".join(edits))["notes"]
    for change, words in edits.items():
        [note] = (note for note in notes if note.startswith(f"Applied from outside, {change}:"))
        line = next(n for n, text in enumerate(source.splitlines(), 1) if change in text.partition("#")[2])
        assert f"train.py:{line}, " in note
        assert words in note


@pytest.mark.parametrize("name", SCRIPTS)
def test_exact_changes_save_what_was_planned_and_end_with_the_same_weights(tmp_path, name):
    changes = "--with", "checkpointing,offload,single_tensor_step"
    before = check(tmp_path, name, "--measure", weights="before.pt")["peak_tensor_bytes"]
    after = check(tmp_path, name, "--measure", *changes, weights="after.pt")["peak_tensor_bytes"]
    planned = check(tmp_path, name, *changes)["peak_tensor_bytes"]
    print(f"FIGURE {name}: {after / before:.2f} of the memory; planned / measured = {planned / after:.4f}")
    assert after < 0.7 * before
    assert planned == pytest.approx(after, rel=0.05)
    torch.testing.assert_close(torch.load(tmp_path / "after.pt"), torch.load(tmp_path / "before.pt"))
