"""A finding: one cause of a peak, with the line and the submodule to look at."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from oomkit.memory.analysis.advice import WITH_A_CASE, Advisor
from oomkit.memory.records.ledger import MODEL, STEP, VALIDATION, Allocation, Workspace, total_bytes
from oomkit.memory.records.modules import Node, dominant_module
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.growth import Growth
from oomkit.support.units import format_bytes

DISCARDED = "Models that were discarded are in a reference cycle, and wait for the garbage collector"
# By its remedy, the kind of growth that is no leak.
_KINDS_WITHOUT_LEAK = {"cache": "kv_cache", "context": "activations", "activations": "activations"}
_WORKSPACE_REMEDIES = {"sum": "count", "index": "mask_indices"}  # by operator


@dataclass(frozen=True)
class Finding:
    """One cause of a peak or of growth, and what to do about it.

    Attributes:
        kind: The type of cause, such as "pairwise_tensor". docs/memory.md lists them.
        phase: The phase in which it weighs, such as "forward".
        file: The user's file that makes its costliest tensor or layer.
        line: The line in that file.
        shape: That tensor's shape.
        bytes: Its share of the peak.
        cause: What takes the memory, with the arithmetic.
        fix: The advice, without what the program does already.
        smaller_batch_helps: Whether a smaller batch would lower it.
        module: The innermost submodule that holds most of it.
        kept_at: For growth, the line that keeps the tensor.
        is_growth: Whether it is memory that outlives its iteration.
        like_a_case: Whether the case with this kind shows the fix.
    """

    kind: str
    phase: str
    file: str
    line: int
    shape: list[int]
    bytes: int
    cause: str
    fix: str
    smaller_batch_helps: bool
    module: str | None = None
    kept_at: Site | None = None
    is_growth: bool = field(default=False, repr=False)
    like_a_case: bool = field(default=True, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return its entry in the `findings` of result.json."""
        fields = asdict(self)
        if self.kept_at:
            fields["kept_at"] = self.kept_at._asdict()
        del fields["like_a_case"], fields["is_growth"]
        return fields


@dataclass(frozen=True)
class Cause:
    """Allocations that have one cause, before the advice is worded."""

    kind: str
    text: str
    remedy: str  # a key of the advisor's remedies
    allocations: list[Allocation]
    shown: Allocation  # the one whose line and shape the finding gives
    bytes: int | None = None  # its share of the peak, if that is not the total of `allocations`
    is_growth: bool = False
    kept_at: Site | None = None

    def to_finding(self, advisor: Advisor, phase: str, smaller_batch_helps: bool) -> Finding:
        by_module: Counter[Node | None] = Counter()
        for allocation in self.allocations:
            by_module[allocation.module] += allocation.bytes
        return Finding(
            kind=self.kind,
            phase=phase,
            file=self.shown.site.file,
            line=self.shown.site.line,
            shape=list(self.shown.storage_shape),
            bytes=total_bytes(self.allocations) if self.bytes is None else self.bytes,
            cause=self.text,
            fix=advisor.fix(self.remedy, grows_with_batch=smaller_batch_helps and phase != "validation"),
            smaller_batch_helps=smaller_batch_helps,
            module=dominant_module(by_module),
            kept_at=self.kept_at,
            is_growth=self.is_growth,
            like_a_case=self.remedy in WITH_A_CASE,
        )


def iteration_name(loop: str, only_infers: bool) -> str:
    """Return what a finding calls an iteration of this loop. A program that trains nothing validates nothing."""
    return "batch" if only_infers and loop == VALIDATION else loop


def growth_finding(growth: Growth, budget: int | None, size: int, advisor: Advisor, only_infers: bool) -> Finding:
    """Return the finding for growth that accounts for `size` bytes of the peak."""
    shown = costliest(growth.kept)
    summary, remedy = _classify_growth(growth, shown)
    projection = growth.describe(budget, iteration_name(growth.last.loop, only_infers))
    text = f"{summary}, above all {arithmetic(shown)}. {projection}"
    kind = _KINDS_WITHOUT_LEAK.get(remedy, "graph_growth")
    cause = Cause(kind, text, remedy, growth.kept, shown, size, is_growth=True, kept_at=growth.kept_at)
    return cause.to_finding(advisor, shown.phase, smaller_batch_helps=remedy in _KINDS_WITHOUT_LEAK)


def _classify_growth(growth: Growth, shown: Allocation) -> tuple[str, str]:
    """Return a few words on what grows, and the key of its remedy."""
    loop = growth.last.loop
    if growth.in_cycle:
        if shown.owner in MODEL:
            return DISCARDED, "discarded_models"
        return "Tensors in a reference cycle wait for the garbage collector", "cycle"
    if growth.graph:
        return "Graphs pile up: each one's activations stay alive", "graph_growth"
    if growth.is_view:
        return "Views pile up, and each keeps all of the tensor that it was cut from", "kept_views"
    if growth.rebuilt and not growth.collected:
        if loop != STEP and is_like_a_cache(shown):
            return "The model's cache gets longer", "cache"
        if loop == STEP and shown.operator != "cat":
            return "Each step's tensors are larger than the last one's", "activations"
        if shown.module:
            return "The model's input gets longer", "context"
    remedy = "kept_predictions" if loop == VALIDATION else "kept_tensors"
    return "Tensors pile up", remedy


def is_like_a_cache(allocation: Allocation) -> bool:
    """Recognise keys or values: [batch, heads, length, head size], or what a layer has made longer by `cat`."""
    if allocation.operator == "cat":
        return allocation.module is not None and len(allocation.shape) > 2
    return len(allocation.shape) == 4


def evaluation_finding(
    graph: list[Allocation], size: int, advisor: Advisor, smaller_batch_helps: bool = True
) -> Finding:
    """Return the finding for a graph that was recorded in evaluation."""
    shown = costliest(graph)
    text = (
        "Evaluation records gradients, so it keeps activations for a backward pass that never comes, "
        f"above all {arithmetic(shown)}."
    )
    cause = Cause("grad_in_eval", text, "grad_in_eval", graph, shown, size)
    return cause.to_finding(advisor, "validation", smaller_batch_helps)


def workspace_finding(workspace: Workspace, advisor: Advisor) -> Finding:
    """Return the finding for a kernel's own temporary."""
    result = workspace.result
    text = f"While it runs, {result.operator} takes a workspace of {format_bytes(workspace.bytes)} beside its result."
    remedy = _WORKSPACE_REMEDIES.get(result.operator, "temporaries")
    cause = Cause("workspace", text, remedy, [result], result, workspace.bytes)
    return cause.to_finding(advisor, result.phase, smaller_batch_helps=result.batched and result.phase != "setup")


def costliest(allocations: list[Allocation]) -> Allocation:
    """Return the largest allocation of the line that holds the most. Of equals, the first: a later one is a copy."""
    by_site: Counter[Site] = Counter()
    for allocation in allocations:
        by_site[allocation.site] += allocation.bytes
    return max(allocations, key=lambda allocation: (by_site[allocation.site], allocation.bytes, -allocation.born))


def shape_text(shape: tuple[int, ...] | list[int]) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def arithmetic(allocation: Allocation) -> str:
    """Spell out an allocation's size, as in `512 × 512 float32 = 1 MiB`."""
    dtype = str(allocation.dtype).removeprefix("torch.")
    return f"{shape_text(allocation.storage_shape)} {dtype} = {format_bytes(allocation.bytes)}"
