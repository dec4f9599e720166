"""`--fix` and `--largest`: their choices over a model of memory, and the commands on real scripts."""

import json
import math
from collections import Counter

import pytest
from helpers import ROOT, command
from hypothesis import given
from hypothesis import strategies as st

from oomkit.check.catalog import CHANGES
from oomkit.check.job import Job
from oomkit.check.largest import accumulation, find_largest
from oomkit.check.outcome import Memory, Outcome, Survey
from oomkit.check.page import render_page
from oomkit.check.search import find_remedies, rank
from oomkit.check.summary import summarise
from oomkit.check.trial import Trial
from oomkit.cli import main
from oomkit.memory.records.ledger import ACTIVATIONS, GRADIENTS, OWNERS, STATE, TEMPORARIES, WEIGHTS

OFFERED = ("single_tensor_step", "checkpointing", "offload", "bf16", "adafactor")


class Arithmetic:
    """Plans a model under Adam by arithmetic. The job's one argument, if any, multiplies the activations."""

    def __init__(self, weights, activations, room, logits=0, fails=(), refuses=(), growth=lambda value: value):
        self.weights, self.activations, self.logits, self.room = weights, activations, logits, room
        self.refuses = refuses
        self.fails, self.growth, self.planned = fails, growth, []

    def __call__(self, job, label=None):
        self.planned.append(job)
        changes, weights = set(job.changes), self.weights
        shares = {"checkpointing": 0.3, "offload": 0.1, "bf16": 0.6}
        kept = self.activations * math.prod(shares.get(name, 1) for name in changes)
        kept = int(kept * self.growth(int(job.arguments[0])) if job.arguments else kept) + self.logits
        model = dict.fromkeys(OWNERS, 0) | {WEIGHTS: weights, STATE: 0 if "adafactor" in changes else 2 * weights}
        step = 0 if changes & {"single_tensor_step", "adafactor"} else weights
        moments = [
            ("forward", model | {ACTIVATIONS: kept}),
            ("optimizer", model | {GRADIENTS: weights, TEMPORARIES: step}),
        ]
        held = max((held for _, held in moments), key=lambda held: sum(held.values()))
        peak = sum(held.values())
        status = "failed" if changes & set(self.fails) else "ok" if peak <= self.room else "over_budget"
        host = int(0.9 * self.activations) if "offload" in changes else 0
        memory = Memory(tensors=peak, total=peak, limit=self.room, host=host, by_owner=held)
        refusals = dict.fromkeys(changes & set(self.refuses), "at line 3, no")
        how = {name: [f"Edit <{name}>."] for name in OFFERED if name not in refusals}
        survey = Survey(how, refusals=refusals, moments=moments)
        return Trial(job, Outcome(status, memory, survey))

    def search(self):
        first = self(Job("train.py"))
        self.planned.clear()
        return summarise(first, *find_remedies(first, self))


@pytest.mark.parametrize(
    ("plan", "best", "plans"),
    [
        (Arithmetic(100, 10, room=450), ["single_tensor_step"], 2),
        (Arithmetic(100, 10, room=350), ["adafactor"], 1),
        (Arithmetic(10, 1000, room=700), ["checkpointing"], 3),
        (Arithmetic(10, 1000, room=200), ["offload"], 3),
        (Arithmetic(100, 300, room=450), ["single_tensor_step", "checkpointing"], 3),
        (Arithmetic(10, 1000, room=700, fails=["checkpointing"]), ["offload"], 3),
    ],
)
def test_exact_changes_come_first_then_the_fewest_then_the_quickest_and_hopeless_ones_are_not_planned(
    plan, best, plans
):
    assert plan.search().remedies[0].changes == best
    assert len(plan.planned) <= plans


@given(st.integers(1, 200), st.integers(0, 3000), st.integers(0, 500), st.floats(0.02, 0.98))
def test_the_search_finds_what_planning_every_candidate_would(weights, activations, logits, share):
    room = int(share * Arithmetic(weights, activations, 0, logits)(Job("")).memory.tensors)
    plan = Arithmetic(weights, activations, room, logits)
    subsets = [[name for place, name in enumerate(OFFERED) if bits >> place & 1] for bits in range(2 ** len(OFFERED))]
    fitting = [changes for changes in subsets if plan(Job("", changes=changes)).within]
    found = [remedy for remedy in plan.search().remedies if remedy.trial.within]
    assert [rank(remedy.changes) for remedy in found[:1]] == sorted(map(rank, fitting))[:1]
    assert all(remedy.trial.job in plan.planned for remedy in found)
    assert max(Counter(tuple(job.changes) for job in plan.planned).values(), default=1) == 1


def test_weights_that_pass_the_budget_take_one_plan_and_are_named_in_the_nearest_miss():
    summary = (plan := Arithmetic(1000, 10, room=900)).search()
    [miss] = (remedy.to_dict() for remedy in summary.remedies)
    assert (miss["changes"], miss["fits"], miss["peak_tensor_bytes"], len(plan.planned)) == (
        ["adafactor"],
        False,
        2000,
        1,
    )
    assert "The weights alone pass" in str(summary)


def test_a_change_that_would_not_be_exact_is_not_offered_and_the_summary_says_why():
    summary = Arithmetic(10, 1000, room=700, refuses=["checkpointing"]).search()
    assert all("checkpointing" not in remedy.changes for remedy in summary.remedies) and summary.remedies
    assert "checkpointing is not offered, as it would not be exact: at line 3, no." in str(summary)


def test_the_price_of_offload_is_in_bytes():
    assert "and take 900 B there" in Arithmetic(10, 1000, room=200).search().remedies[0].price


def test_the_page_draws_the_remedies_and_shows_their_text_as_text():
    summary = Arithmetic(100, 10, room=450).search()
    page = render_page(summary.first.outcome, summary=summary)
    assert "Edit &lt;single_tensor_step&gt;." in page
    assert "data:image/png" in page


GROWTHS = {"linear": lambda n: n, "square": lambda n: n * n / 20, "steps": lambda n: 64 * math.ceil(n / 64)}


@given(st.sampled_from(list(GROWTHS)), st.integers(1, 2000), st.integers(1, 100), st.integers(1, 60_000))
def test_the_largest_value_fits_and_the_next_does_not(growth, weights, activations, room):
    plan = Arithmetic(weights, activations, room, growth=GROWTHS[growth])
    largest, trial = find_largest(Job("", ["{}"]), range(1, 513), plan)
    assert len(plan.planned) <= (6 if growth == "linear" else 20)
    fitting = [value for value in range(1, 513) if plan(Job("", [str(value)])).within]
    assert largest == max(fitting, default=None)
    assert trial.job.arguments == [str(largest or 1)]


@pytest.mark.parametrize(("largest", "wanted", "split"), [(90, 512, (8, 64)), (50, 100, (2, 50)), (40, 101, (3, 34))])
def test_accumulation_keeps_the_effective_batch_where_a_divisor_is_near(largest, wanted, split):
    assert accumulation(largest, wanted) == split


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--with", "bf16,fp8"], f'no change "fp8". Name some of {",".join(CHANGES)}'),
        (["--largest", "8..1"], "low to high"),
        (["--largest", "1-8"], "as 1..512"),
        (["--largest", "1..8"], "needs a {}"),
    ],
)
def test_a_wrong_option_is_refused_with_the_right_form(capsys, words, message):
    assert main(["check", "--budget", "1GiB", *words, __file__]) == 2
    assert message in capsys.readouterr().err


def check(folder, *words):
    done = command("-m", "oomkit", "check", "--json", folder / "report.json", *words, cwd=folder)
    assert (folder / "report.json").exists(), done.stderr
    return json.loads((folder / "report.json").read_text()) | {"output": done.stdout + done.stderr}


DEEP = """\
import sys, torch
from torch import nn
print("the script speaks")
model = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(6))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    model(torch.randn(int(sys.argv[1]), 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
def test_fix_plans_its_remedy_quietly_and_leaves_the_script_alone(tmp_path):
    (tmp_path / "train.py").write_text(DEEP)
    report = check(tmp_path, "--budget", "300MiB", "--fix", "train.py", 2)
    best = report["remedies"][0]
    assert (best["changes"], best["fits"], best["exact"]) == (["adam_8bit"], True, False)
    assert best["peak_tensor_bytes"] < report["memory"]["budget_bytes"] < report["memory"]["peak_tensor_bytes"]
    assert best["how"].startswith("At train.py:5, ") and "AdamW8bit" in best["how"]
    assert "Planning with adam_8bit" in report["output"]
    assert report["output"].count("the script speaks") == 0
    assert "fix.py" not in report["output"]
    assert (tmp_path / "train.py").read_text() == DEEP


@pytest.mark.slow
@pytest.mark.parametrize("limit", [("--budget", "2GiB"), ("--gpu", "t4")])
def test_largest_gives_a_batch_that_fits_and_the_next_does_not(tmp_path, limit):
    (tmp_path / "train.py").write_text(DEEP)
    report = check(tmp_path, *limit, "--largest", "1..262144", "train.py", "{}")
    statuses = [check(tmp_path, *limit, "train.py", report["largest"] + more)["status"] for more in (0, 1)]
    assert [report["status"], *statuses] == ["ok", "ok", "over_budget"]
    assert "for an effective batch of 262144" in " ".join(report["output"].split())
    print(f"FIGURE {limit}: {report['largest']} in {report['output'].count('Planning at')} plans")


@pytest.mark.slow
def test_a_tensor_over_all_pairs_is_sent_to_the_case_that_cures_it(tmp_path):
    script = ROOT / "examples" / "originals" / "latent_space.py"
    report = check(tmp_path, "--budget", "11GiB", "--fix", "--html", "page.html", script)
    assert not any(remedy["fits"] for remedy in report["remedies"])
    assert (ROOT / "latent_space" / "fix.py").as_uri() in (tmp_path / "page.html").read_text()
