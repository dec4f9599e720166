"""From the blocks alive at a peak to their causes. Each block is put down to the first cause that claims it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oomkit.memory.growth import Growth
from oomkit.memory.ledger import GRADIENTS, INPUTS, STATE, WEIGHTS, Block, Snapshot
from oomkit.memory.lineage import WIDE, repeated_size
from oomkit.memory.sites import Site
from oomkit.units import format_bytes

_LEAST_SHARE = 0.03  # of the peak, for a finding

_FIXES = {
    "table": "Look rows up with nn.Embedding or nn.EmbeddingBag and sparse=True, so that the gradient holds only the "
    "rows in use, and step with a sparse optimizer. SparseAdam still keeps two tables of moments; a row-wise "
    "optimizer keeps one number a row.",
    "model": "Use an optimizer with less state (SGD, Adafactor), train fewer of the weights, or take a smaller model.",
    "multi_hot_layer": "A Linear layer over multi-hot rows is a weighted sum of its columns. nn.EmbeddingBag(mode="
    '"sum") with per_sample_weights, plus a bias, is the same function and reads only the ids that occur.',
    "wide_input": "Pool over time or space (a masked mean or max, adaptive pooling) instead of flattening.",
    "wide_output": "Score a sample of the classes, or use nn.AdaptiveLogSoftmaxWithLoss, or a narrower last layer.",
    "dense_input": "Keep the input sparse: ids and offsets for nn.EmbeddingBag, or an edge list.",
    "pairwise_tensor": "If the broadcast is an accident, make the shapes match. Otherwise sample the pairs, or work in "
    "blocks and recompute them in the backward pass; for attention, use F.scaled_dot_product_attention; for cosines, "
    "multiply the normalised matrices.",
    "graph_growth": "Keep numbers and not tensors between steps: loss.item() or .detach(), also for a recurrent state. "
    "Drop retain_graph=True, and validate under torch.no_grad(). To accumulate gradients, call backward on each "
    "batch's own loss.",
    "kept_tensors": "Reduce the results as you go, or move them to the CPU or to disk. If what keeps them has a limit, "
    "the growth ends there.",
    "grad_in_eval": "Evaluate under torch.no_grad(). model.eval() alone does not turn autograd off.",
    "frozen_table": "Keep the table in a memory-mapped file or on the CPU, and move only a batch's rows to the device.",
    "data": "Keep the data on the CPU or on disk, and move one batch at a time.",
    "logits": "Compute the loss a chunk of positions at a time under torch.utils.checkpoint, or lower the batch size.",
    "activations": "Lower the batch size and accumulate gradients, shorten the inputs, use bf16, or recompute "
    "activations with torch.utils.checkpoint.",
}


@dataclass(frozen=True)
class Finding:
    """One cause. `file` and `line` are where its costliest tensor is made, and `bytes` is its share of the peak."""

    kind: str
    phase: str
    file: str
    line: int
    shape: list[int]
    bytes: int
    cause: str
    fix: str
    smaller_batch_helps: bool


def shape_text(shape: tuple[int, ...] | list[int]) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def _arithmetic(block: Block) -> str:
    return f"{shape_text(block.shape)} {str(block.dtype).removeprefix('torch.')} = {format_bytes(block.bytes)}"


def _total(blocks: list[Block]) -> int:
    return sum(block.bytes for block in blocks)


def costliest(blocks: list[Block]) -> Block:
    """The largest block of the line that holds the most."""
    by_site: Counter[Site] = Counter()
    for block in blocks:
        by_site[block.site] += block.bytes
    return max(blocks, key=lambda block: (by_site[block.site], block.site, block.bytes, -block.born))


def growth_finding(growth: Growth, budget: int | None, size: int) -> Finding:
    block, graph = costliest(growth.kept), growth.graph
    what = "Graphs pile up: each one's activations stay alive" if graph else "Tensors pile up"
    cause = f"{what}, above all {_arithmetic(block)}. {growth.describe(budget)}"
    fix = _FIXES["graph_growth" if graph else "kept_tensors"]
    return Finding("graph_growth", block.phase, *block.site, list(block.shape), size, cause, fix, False)


def evaluation_finding(blocks: list[Block], size: int, helps: bool = True) -> Finding:
    block = costliest(blocks)
    cause = (
        "Evaluation records gradients, so it keeps activations for a backward pass that never comes, "
        f"above all {_arithmetic(block)}."
    )
    return Finding(
        "grad_in_eval", "validation", *block.site, list(block.shape), size, cause, _FIXES["grad_in_eval"], helps
    )


class Diagnosis:
    """The findings for a peak that passed the budget."""

    def __init__(self, peak: Snapshot, budget: int, growth: Growth | None, projected: int = 0) -> None:
        self.peak, self.budget, self.growth, self.projected = peak, budget, growth, projected
        self._left = sorted(peak.blocks, key=lambda block: block.born or math.inf)  # a refused block was never born
        shapes = {tuple(sorted(block.shape)) for block in self._left if block.owner == WEIGHTS and block.trainable}

        def is_models(block: Block) -> bool:
            like_a_weight = tuple(sorted(block.shape)) in shapes
            by_product = block.phase in ("backward", "optimizer") and not block.pairwise
            return block.owner in (WEIGHTS, STATE) or (like_a_weight and (block.owner == GRADIENTS or by_product))

        self._model = self._take(is_models)
        self.fixed_bytes = _total(self._model)  # what no batch size changes
        causes = (self._weights, self._old_graphs, self._multi_hot, self._pairwise, self._evaluation, self._rest)
        found = sorted((finding for cause in causes for finding in cause()), key=lambda finding: -finding.bytes)
        least = _LEAST_SHARE * (peak.bytes + projected)
        self.findings = [finding for rank, finding in enumerate(found) if finding.bytes >= least or not rank]

    def _take(self, claims: Callable[[Block], object]) -> list[Block]:
        taken = [block for block in self._left if claims(block)]
        self._left = [block for block in self._left if not claims(block)]
        return taken

    def _finding(self, kind: str, block: Block, size: int, cause: str, fix: str, batched: bool = False) -> Finding:
        helps = batched and self.fixed_bytes < self.budget
        return Finding(kind, self.peak.phase, *block.site, list(block.shape), size, cause, _FIXES[fix], helps)

    def _weights(self) -> Iterator[Finding]:
        by_shape: dict[tuple[int, ...], list[Block]] = {}
        for block in self._model:
            by_shape.setdefault(tuple(sorted(block.shape)), []).append(block)
        ordinary = []
        for sides, blocks in by_shape.items():
            weights = [block for block in blocks if block.owner == WEIGHTS]
            wide = len(sides) == 2 and sides[1] >= max(WIDE, 6 * sides[0])
            if not weights or not (wide or weights[0].table) or _total(blocks) < _LEAST_SHARE * self.peak.bytes:
                ordinary += blocks
            else:
                yield from self._large_weight(costliest(weights), blocks, _total(weights))
        if weights := [block for block in ordinary if block.owner == WEIGHTS]:
            kind = "dense_optimizer_state" if any(block.trainable for block in weights) else "frozen_table"
            what = "The model itself" if len(ordinary) == len(self._model) else "The rest of the model"
            cause = f"{what}: {format_bytes(_total(weights))} of weights{_companions(ordinary)}."
            yield self._finding(kind, costliest(weights), _total(ordinary), cause, "model")

    def _large_weight(self, weight: Block, blocks: list[Block], own: int) -> Iterator[Finding]:
        size, width = _total(blocks), max(weight.shape)
        if not weight.trainable:
            cause = f"A frozen table of {_arithmetic(weight)} is held whole, though a batch reads few of its rows."
            yield self._finding("frozen_table", weight, size, cause, "frozen_table")
        elif weight.table or (weight.multi_hot and size > own):
            what = f"table of {width:,} rows" if weight.table else f"{width:,}-wide layer"
            cause = f"The {what} ({_arithmetic(weight)}) is updated whole{_companions(blocks)}."
            yield self._finding("dense_optimizer_state", weight, size - own * (not weight.table), cause, "table")
            size = own
        if weight.trainable and not weight.table:
            cause = f"A {width:,}-wide layer has weights of {_arithmetic(weight)}{_companions(blocks) * (size > own)}."
            fix = "multi_hot_layer" if weight.multi_hot else "wide_input" if weight.shape[1] == width else "wide_output"
            yield self._finding("wide_layer", weight, size, cause, fix)

    def _old_graphs(self) -> Iterator[Finding]:
        now = self.peak.round

        def is_old(block: Block) -> bool:
            if block.round is None or block.round == now:
                return False
            return block.graph or bool(self.growth and block.round.loop == self.growth.last.loop)

        # A last output that lingers until its variable is assigned again is no graph.
        old = [block for block in self._left if is_old(block)]
        # Nor is one validation batch's graph a fault of its own: it should never have been recorded.
        lingers = len({block.round for block in old}) == 1 and all(block.phase == "validation" for block in old)
        if self.growth:
            yield growth_finding(self.growth, self.budget, _total(self._take(is_old)) + self.projected)
        elif sum(block.bytes > 64 for block in old) > 2 and not lingers:
            block, loop = costliest(self._take(is_old)), (old[0].round or now or ("step",))[0]
            cause = f"The graph of an earlier {loop} is still alive, above all {_arithmetic(block)}."
            yield self._finding("graph_growth", block, _total(old), cause, "graph_growth")

    def _multi_hot(self) -> Iterator[Finding]:
        widths = {block.shape[1:] for block in self._model if len(block.shape) == 2 and block.shape[1] >= WIDE}

        def is_multi_hot(block: Block) -> bool:  # zeros on their way into a wide layer have not been filled in yet
            return (block.multi_hot or (block.zeros and block.shape[1:] in widths)) and not repeated_size(block.shape)

        if blocks := self._take(is_multi_hot):
            block = costliest(blocks)
            cause = f"The input is built dense, {_arithmetic(block)}, though nearly all of it is zeros."
            yield self._finding("dense_input", block, _total(blocks), cause, "dense_input", block.phase != "setup")

    def _pairwise(self) -> Iterator[Finding]:
        while origins := [block.pairwise for block in self._left if block.pairwise]:
            origin = max(origins, key=lambda block: block.bytes)
            side = repeated_size(origin.shape)

            def is_related(block: Block, origin: Block = origin, side: int | None = side) -> bool:
                same_line = block.pairwise is not None and block.pairwise.site == origin.site
                return same_line or block.shape == origin.shape or (side is not None and block.shape.count(side) > 1)

            blocks = self._take(is_related)
            cause = f"A tensor over all pairs, {_arithmetic(origin)}"
            if len(blocks) > 1:
                cause += (
                    f"; with those made from it, {len(blocks)} are alive at once, {format_bytes(_total(blocks))} in all"
                )
            yield self._finding(
                "pairwise_tensor", origin, _total(blocks), cause + ".", "pairwise_tensor", origin.batched
            )
        if blocks := self._take(
            lambda block: (
                len(block.shape) == 2
                and (repeated_size(block.shape) or 0) >= (1024 if block.zeros or block.multi_hot else WIDE)
            )
        ):
            cause = f"A dense matrix over all pairs, {_arithmetic(costliest(blocks))}."
            yield self._finding("pairwise_tensor", costliest(blocks), _total(blocks), cause, "dense_input")

    def _evaluation(self) -> Iterator[Finding]:
        if blocks := self._take(lambda block: block.graph and block.phase == "validation"):
            yield evaluation_finding(blocks, _total(blocks), self.fixed_bytes < self.budget)

    def _rest(self) -> Iterator[Finding]:
        if blocks := self._take(lambda block: block.owner == INPUTS and block.phase == "setup"):
            cause = f"Data from the set-up is held whole, above all {_arithmetic(costliest(blocks))}."
            yield self._finding("dense_input", costliest(blocks), _total(blocks), cause, "data")
        if self._left:
            block = costliest([block for block in self._left if block.phase != "backward"] or self._left)
            cause = f"One batch's activations and temporaries, above all {_arithmetic(block)}."
            fix = "logits" if len(block.shape) > 1 and block.shape[-1] >= WIDE else "activations"
            yield self._finding("activations", block, _total(self._left), cause, fix, batched=True)


def _companions(blocks: list[Block]) -> str:
    sizes: Counter[str] = Counter()
    for block in blocks:
        if block.owner != WEIGHTS:
            sizes[block.owner] += block.bytes
    parts = [f"{format_bytes(size)} of {owner}" for owner, size in sizes.items()]
    return ", with " + " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]])) if parts else ""
