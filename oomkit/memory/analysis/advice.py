"""What to do about each cause. It leaves out what the program does already, and uses its libraries' own settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

# For each cause, its remedies. The key of a remedy is its topic, for which a library may have a setting.
# The fields in braces depend on the card.
_REMEDIES = {
    "table": {
        "": "look rows up with nn.Embedding or nn.EmbeddingBag and sparse=True, so that the gradient holds only the "
        "rows in use, and step with a sparse optimizer. SparseAdam still keeps two tables of moments; a row-wise "
        "optimizer keeps one number a row. If the table alone is too large, use narrower rows, 16 bits or shards"
    },
    "model": {
        "foreach": "pass foreach=False or fused=True to the optimizer, which spares a temporary as large as the model",
        "adafactor": "use an optimizer with less state (Adafactor, or SGD without momentum)",
        "": "train fewer of the weights (LoRA, frozen layers)",
        "smaller": "take a smaller model",
    },
    "frozen_model": {
        "half": "load the weights in 16 bits",
        "": "store them in fewer bits (quantize them)",
        "smaller": "take a smaller model",
    },
    "multi_hot_layer": {
        "": 'a Linear layer over multi-hot rows is a weighted sum of its columns. nn.EmbeddingBag(mode="sum") with '
        "per_sample_weights, plus a bias, is the same function and reads only the ids that occur"
    },
    "wide_input": {"": "pool over time or space (a masked mean or max, adaptive pooling) instead of flattening"},
    "wide_output": {"": "score a sample of the classes, or use nn.AdaptiveLogSoftmaxWithLoss or a narrower last layer"},
    "dense_input": {"": "keep the input sparse: ids and offsets for nn.EmbeddingBag, or an edge list"},
    "adjacency": {
        "": "if the matrix is mostly zeros, keep it sparse: an edge list with index_add_, or torch.sparse.mm",
        "blocks": "work on a block of its rows at a time",
    },
    "decomposition": {
        "": "ask only for the vectors in use: full_matrices=False or torch.svd_lowrank for an SVD, "
        'mode="reduced" for QR, and torch.lobpcg for a few eigenvectors'
    },
    "pairwise_tensor": {
        "": "if the broadcast is an accident, make the shapes match. Otherwise sample the pairs, or work in blocks "
        "and recompute them in the backward pass; for cosines, multiply the normalised matrices"
    },
    "attention": {
        "attention": "use F.scaled_dot_product_attention, whose fused kernels never form this tensor",
        "": "shorten the inputs",
    },
    "unfused_attention": {
        "": "no fused kernel of F.scaled_dot_product_attention takes this call, so it forms all the scores. Give it "
        "four dimensions, a head size that is a multiple of 8 and as many heads of keys as of queries, in float32 or "
        "a 16-bit type that the card has{which_type}, and switch no kernel off"
    },
    "graph_growth": {
        "": "keep numbers and not tensors between steps: loss.item() or .detach(), also for a recurrent state. Drop "
        "retain_graph=True. To add up gradients over batches, call backward on each batch's own loss",
        "no_grad": "if the graphs are an evaluation's, run that under torch.no_grad()",
    },
    "kept_tensors": {
        "": "reduce the results as you go, or move them to the CPU or to disk. If what keeps them has a limit, the "
        "growth ends there"
    },
    "kept_views": {"": "keep a copy of the part that you need, as in x[:, 0].clone()"},
    "cycle": {
        "": "break the cycle. In an autograd.Function, keep tensors with ctx.save_for_backward and not as attributes "
        "of ctx"
    },
    "discarded_models": {
        "": "call gc.collect() after deleting a model, or break the cycle: a hook or a scheduler's function that "
        "refers to its own object makes one"
    },
    "unused_graph": {
        "": "run the model under torch.no_grad(), as no backward pass follows. A result keeps its whole graph alive, "
        "and a notebook keeps each cell's last value in Out"
    },
    "count": {"": "sum a slice at a time, since sum first converts all of its input to the type of its result"},
    "mask_indices": {
        "": "flatten the tensor and the mask first, or use torch.where: a mask becomes an int64 index for each of its "
        "dimensions"
    },
    "kept_predictions": {"predictions": "reduce the results as you go, or move them to the CPU or to disk"},
    "cache": {"cache": "decode fewer texts, beams or tokens, or keep the cache of keys and values on the CPU"},
    "context": {"": "limit the length of the context, and compute only the last position's output"},
    "copy": {
        "": 'load a checkpoint with map_location="cpu", or delete it after load_state_dict; keep the best or the '
        "averaged weights on the CPU"
    },
    "grad_in_eval": {"": "evaluate under torch.no_grad(). model.eval() alone does not turn autograd off"},
    "frozen_table": {
        "": "keep the table in a memory-mapped file or on the CPU, and move only a batch's rows to the device"
    },
    "data": {"": "keep the data on the CPU or on disk, and move one batch at a time"},
    "logits": {
        "": "compute the loss a chunk of positions at a time, and recompute each chunk in the backward pass",
        "batch": "lower the batch size",
        "bf16": "use {half_types} under torch.autocast",
        "checkpointing": "recompute the layers' activations with torch.utils.checkpoint",
    },
    "activations": {
        "batch": "lower the batch size and accumulate gradients",
        "": "make the inputs shorter or smaller",
        "bf16": "use {half_types} under torch.autocast",
        "checkpointing": "recompute activations with torch.utils.checkpoint",
    },
    "evaluation": {
        "evaluation": "run the model on smaller batches",
        "bf16": "use {half_types} under torch.autocast",
    },
    "temporaries": {"": "work on a slice at a time, and free each result before the next is made"},
}
_FIELDS_WITH_BF16 = {"half_types": "bf16 or float16", "which_type": ""}
_FIELDS_WITHOUT_BF16 = {"half_types": "float16", "which_type": " (float16)"}
_KEEP_THE_BATCH = (
    "keep the batch, whose samples are compared with each other, and encode it in parts with cached gradients "
    "(GradCache, or the Cached losses of sentence-transformers)"
)
# The causes that one of the five cases has too, so that its page shows the fix.
WITH_A_CASE = {
    "table",
    "multi_hot_layer",
    "dense_input",
    "wide_input",
    "frozen_table",
    "pairwise_tensor",
    "graph_growth",
    "grad_in_eval",
}


@dataclass(frozen=True)
class Advisor:
    """Words each remedy in the terms of the libraries that the program uses."""

    done: frozenset[str] = frozenset()  # the topics that the program has seen to, or that do not apply to it
    settings: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # by topic: a library, and its words
    own: Mapping[str, str] = field(default_factory=dict)  # by topic: what suits this program better, and comes first
    has_bf16: bool = True

    def keeping_the_batch(self) -> "Advisor":
        """Advise no smaller batch: its samples are compared, so it has another loss however its gradients add up."""
        settings = {topic: words for topic, words in self.settings.items() if topic != "batch"}
        return replace(self, settings=settings, own={"batch": _KEEP_THE_BATCH, **self.own})

    def without_bf16(self) -> "Advisor":
        """Advise float16 alone, for a card before Ampere. There bf16 has no fused attention, and may need more."""
        settings = dict(self.settings)
        for topic in settings.keys() & {"bf16", "half"}:
            library, words = settings[topic]
            settings[topic] = library, words.replace("bf16-", "16-").replace("bf16", "fp16").replace("bfloat", "float")
        return replace(self, settings=settings, has_bf16=False)

    def fix(self, cause: str, grows_with_batch: bool = False) -> str:
        """Return the advice for a cause: a sentence of remedies, and then the libraries' settings for them."""
        remedies = self._remedies(cause, grows_with_batch)
        *first, last = remedies.values()
        text = f"{'; '.join(first)}; or {last}." if first else f"{last}."
        sentence = text[0].upper() + text[1:]
        return " ".join([sentence, *self._settings_for(remedies)])

    def _remedies(self, cause: str, grows_with_batch: bool) -> dict[str, str]:
        """Return the remedies that apply, by topic. The program's own come first, and replace the general ones."""
        fields = _FIELDS_WITH_BF16 if self.has_bf16 else _FIELDS_WITHOUT_BF16
        general = {topic: text.format(**fields) for topic, text in _REMEDIES[cause].items() if topic not in self.done}
        topics = set(general)
        if grows_with_batch:
            topics.add("batch")
        remedies = {topic: text for topic, text in self.own.items() if topic in topics}
        for topic, text in general.items():
            remedies.setdefault(topic, text)
        return remedies

    def _settings_for(self, topics: Iterable[str]) -> list[str]:
        """Return a sentence for each library that has settings for these topics."""
        by_library: dict[str, list[str]] = {}
        for topic in topics:
            if topic in self.settings:
                library, words = self.settings[topic]
                by_library.setdefault(library, []).append(words)
        return [f"In {library}: {', '.join(words)}." for library, words in by_library.items()]
