"""A finding: one cause of a peak, with the line and the submodule to look at."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from oomkit.memory.analysis.advice import WITH_A_CASE, Advisor
from oomkit.memory.records.ledger import MODEL, STEP, VALIDATION, Allocation, Workspace
from oomkit.memory.records.modules import Node, holder
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.growth import Growth
from oomkit.support.units import format_bytes

DISCARDED = "Models that were discarded are in a reference cycle, and wait for the garbage collector"
_KINDS = {"cache": "kv_cache", "context": "activations", "activations": "activations"}  # of growth that is no leak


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
    module: str | None = None  # the submodule that holds most of it
    kept_at: Site | None = None  # for growth, the line that keeps the tensor
    is_growth: bool = field(default=False, repr=False)
    like_a_case: bool = field(default=True, repr=False)  # whether the case with this kind shows the fix

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self) | {"kept_at": self.kept_at and self.kept_at._asdict()}
        del fields["like_a_case"], fields["is_growth"]
        return fields


def finding(
    kind: str,
    allocation: Allocation,
    allocations: list[Allocation],
    cause: str,
    remedy: str,
    advisor: Advisor,
    **fields: Any,
) -> Finding:
    """`allocation` is the one to show, of the `allocations` that have this cause."""
    sizes: Counter[Node | None] = Counter()
    for part in allocations:
        sizes[part.module] += part.bytes
    fields = {"phase": allocation.phase, "bytes": total(allocations), "smaller_batch_helps": False, **fields}
    fix = advisor.fix(remedy, fields["smaller_batch_helps"] and fields["phase"] != "validation")
    fields |= {"fix": fix, "like_a_case": remedy in WITH_A_CASE, "module": holder(sizes)}
    return Finding(
        kind, file=allocation.site.file, line=allocation.site.line, shape=list(allocation.shape), cause=cause, **fields
    )


def growth_finding(growth: Growth, budget: int | None, size: int, advisor: Advisor) -> Finding:
    allocation = costliest(growth.kept)
    if growth.in_cycle and allocation.owner in MODEL:
        what, remedy = DISCARDED, "discarded_models"
    elif growth.in_cycle:
        what, remedy = "Tensors in a reference cycle wait for the garbage collector", "cycle"
    elif growth.is_view and not growth.graph:
        what, remedy = "Views pile up, and each keeps all of the tensor that it was cut from", "kept_views"
    elif growth.graph:
        what, remedy = "Graphs pile up: each one's activations stay alive", "graph_growth"
    elif growth.rebuilt and not growth.collected and growth.last.loop != STEP and is_like_a_cache(allocation):
        what, remedy = "The model's cache gets longer", "cache"
    elif growth.rebuilt and not growth.collected and growth.last.loop == STEP and allocation.operator != "cat":
        what, remedy = "Each step's tensors are larger than the last one's", "activations"
    elif growth.rebuilt and not growth.collected and allocation.module:
        what, remedy = "The model's input gets longer", "context"
    else:
        what, remedy = "Tensors pile up", "kept_predictions" if growth.last.loop == VALIDATION else "kept_tensors"
    cause = f"{what}, above all {arithmetic(allocation)}. {growth.describe(budget)}"
    fields = {"bytes": size, "kept_at": growth.kept_at, "smaller_batch_helps": remedy in _KINDS, "is_growth": True}
    return finding(_KINDS.get(remedy, "graph_growth"), allocation, growth.kept, cause, remedy, advisor, **fields)


def is_like_a_cache(allocation: Allocation) -> bool:
    """Recognise keys or values: [batch, heads, length, head size], or what a layer has made longer by `cat`."""
    if allocation.operator == "cat":
        return allocation.module is not None and len(allocation.shape) > 2
    return len(allocation.shape) == 4


def evaluation_finding(allocations: list[Allocation], size: int, advisor: Advisor, helps: bool = True) -> Finding:
    allocation = costliest(allocations)
    cause = (
        "Evaluation records gradients, so it keeps activations for a backward pass that never comes, "
        f"above all {arithmetic(allocation)}."
    )
    fields = {"phase": "validation", "bytes": size, "smaller_batch_helps": helps}
    return finding("grad_in_eval", allocation, allocations, cause, "grad_in_eval", advisor, **fields)


def workspace_finding(workspace: Workspace, advisor: Advisor) -> Finding:
    result = workspace.result
    cause = f"While it runs, {result.operator} takes a workspace of {format_bytes(workspace.bytes)} beside its result."
    remedy = {"sum": "count", "index": "mask_indices"}.get(result.operator, "temporaries")
    return finding(
        "workspace",
        result,
        [result],
        cause,
        remedy,
        advisor,
        bytes=workspace.bytes,
        smaller_batch_helps=result.batched and result.phase != "setup",
    )


def costliest(allocations: list[Allocation]) -> Allocation:
    """Return the largest allocation of the line that holds the most. Of equals, the first: a later one is a copy."""
    by_site: Counter[Site] = Counter()
    for allocation in allocations:
        by_site[allocation.site] += allocation.bytes
    return max(allocations, key=lambda allocation: (by_site[allocation.site], allocation.bytes, -allocation.born))


def total(allocations: list[Allocation]) -> int:
    return sum(allocation.bytes for allocation in allocations)


def shape_text(shape: tuple[int, ...] | list[int]) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def arithmetic(allocation: Allocation) -> str:
    dtype = str(allocation.dtype).removeprefix("torch.")
    return f"{shape_text(allocation.shape)} {dtype} = {format_bytes(allocation.bytes)}"
