"""The page of `oomkit check --html`, from the outcome that the terminal and the JSON show."""

import shlex

from oomkit.check.outcome import Checked, Outcome
from oomkit.check.summary import Summary
from oomkit.check.trial import Trial
from oomkit.report import render
from oomkit.support.account import MARGIN, OVERHEAD, Bar, Chart
from oomkit.support.units import format_bytes

_TONES = {"ok": "good", "incomplete": "doubtful", "over_budget": "bad", "failed": "bad"}


def render_page(outcome: Outcome, answer: str | None = None, summary: Summary | None = None) -> str:
    """Return the page. `answer` is what a search has found, and `summary` what `--fix` has."""
    checked = outcome.checked
    has_failed = outcome.status == "failed"
    lead = [str(outcome.message), "So there is no verdict."] if has_failed else outcome.verdict_lines()
    if checked.changes:
        lead.append(f"That is with --with {','.join(checked.changes)}, and not the script as it is written.")
    if answer:
        lead.insert(0, answer)
    return render(
        "check.html",
        title=f"oomkit check {checked.script} {shlex.join(checked.arguments)}".strip(),
        tone=_TONES[outcome.status],
        lead=[*lead, *outcome.caveats()],
        facts=_facts(checked, outcome),
        errors=outcome.errors,
        account=None if has_failed else outcome.account,
        summary=summary,
        remedies=_before_and_after(summary) if summary else None,
        host=_host_chart(outcome),
    )


def _facts(checked: Checked, outcome: Outcome) -> dict[str, str]:
    limit = format_bytes(outcome.memory.limit)
    facts = {
        "Script": checked.script,
        "Arguments": shlex.join(checked.arguments) or "none",
        "Changes": ", ".join(checked.changes) or "none",
        "Limit": f"the {checked.gpu}, with {limit}" if checked.gpu else f"{limit} of tensors",
    }
    if checked.ram is not None:
        facts["Limit"] += f", and {format_bytes(checked.ram)} of tensors on the host"
    if checked.nproc:
        facts["Ranks"] = f"the first of {checked.nproc}"
    facts["Method"] = "a plan, which is a dry run on a pretended GPU" if checked.planned else "a real run"
    facts["Time"] = f"{outcome.seconds:.1f} s in the script, until {outcome.finished}"
    return facts


def _host_chart(outcome: Outcome) -> Chart | None:
    if outcome.checked.ram is None:
        return None
    bar = Bar(label="the host", parts={"tensors": outcome.memory.host})
    return Chart(bars=[bar], counted="the host's tensors", limit=outcome.checked.ram, limit_name="--ram")


def _before_and_after(summary: Summary) -> Chart:
    """Return the peak of the script as it was given, and with each remedy."""
    first = summary.first
    trials = [first, *(remedy.trial for remedy in summary.remedies)]
    return Chart(
        bars=list(map(_peak_bar, trials)),
        counted="on the card" if first.job.gpu else "live tensors",
        limit=first.memory.limit,
        limit_name=first.job.gpu or "budget",
    )


def _peak_bar(trial: Trial) -> Bar:
    memory = trial.memory
    parts = memory.by_owner | {OVERHEAD: memory.total - memory.tensors, MARGIN: memory.margin}
    return Bar(label="\n+ ".join(trial.job.changes) or "as written", parts=parts)
