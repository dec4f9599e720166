"""Every flag of every case: its symptom, and its plan."""

import math
from functools import cache

import pytest
import torch
from helpers import CASES, RECIPES, command, kinds, matrix, result_of, train

from oomkit.config.build import build_data, build_task
from oomkit.config.compose import train_config
from oomkit.units import GiB

# Small enough to run for real, and large enough that a plan skips the tensors that matter.
MIDDLING = {
    "recsys_dssm": "data.generated.users=40000 data.generated.clicks=60000 model.width=64 data.batch_size=256",
}
FEW_STEPS = "trainer.max_steps=5", "trainer.limit_val_batches=5"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def run(case, *settings, status=0):
        out = tmp_path_factory.mktemp("run")
        return train(out, f"case={case}", *MIDDLING[case].split(), *FEW_STEPS, *settings, status=status)

    return run


def peak(result):
    return result["memory"]["peak_tensor_bytes"]


def built(case, bug):
    config = train_config([f"case={case}", "size=smoke", f"bug={bug}"])
    (data := build_data(config)).setup()
    return build_task(config, data.assets), data


def overflows(kind):
    """In a budget that just holds the fixed program, the run stops with this finding."""

    def symptom(run, case, bug):
        budget = f"memory.budget={int(1.05 * peak(run(case)))}"
        result = run(case, f"bug={bug}", budget, status=0 if bug == "null" else 3)
        return kind in kinds(result)

    return symptom


def infinite_loss_for_a_perfect_miss(run, case, bug):
    return math.isinf(built(case, bug)[0].loss.cross_entropy(torch.ones(1), torch.zeros(1)).item())


SYMPTOMS = {
    ("recsys_dssm", "dense_input"): overflows("dense_input"),
    ("recsys_dssm", "dense_optimizer"): overflows("dense_optimizer_state"),
    ("recsys_dssm", "unstable_loss"): infinite_loss_for_a_perfect_miss,
}
FLAGS = [(case, flag) for case in CASES for flag in CASES[case]["bugs"]]


@pytest.mark.parametrize(("case", "flag"), FLAGS)
def test_the_symptom_appears_with_the_flag_and_is_absent_without_it(run, notes, case, flag):
    symptom = SYMPTOMS[case, flag]
    assert symptom(run, case, flag)
    assert any(note.startswith(f"bug={flag}: ") for note in notes)
    assert not symptom(run, case, "null")


@pytest.mark.parametrize(("case", "recipe"), RECIPES)
def test_fixed_recipes_get_no_findings_and_their_plan_is_within_5_percent(run, case, recipe):
    settings = [f"recipe={recipe}"] * (recipe != "reference")
    real, plan = run(case, *settings), run(case, *settings, "plan=true")
    assert real["findings"] == plan["findings"] == plan["memory"]["uncertain"] == []
    assert peak(plan) == pytest.approx(peak(real), rel=0.05)


@pytest.mark.parametrize(
    ("case", "flag"), matrix(FLAGS, ("recsys_dssm", "dense_input"), ("ocr_crnn", "val_keeps_graphs"))
)
def test_the_plan_of_a_flag_is_within_5_percent(run, case, flag):
    assert peak(run(case, f"bug={flag}", "plan=true")) == pytest.approx(peak(run(case, f"bug={flag}")), rel=0.05)


def test_the_planned_largest_batch_fits_and_a_larger_one_does_not(tmp_path):
    settings = "memory.budget=8MiB", "trainer.max_steps=2", "trainer.limit_val_batches=1"
    largest = train(tmp_path / "plan", *settings, "plan=true")["memory"]["max_batch_size"]
    train(tmp_path / "fits", *settings, f"data.batch_size={largest}")
    assert train(tmp_path / "over", *settings, f"data.batch_size={int(1.1 * largest)}", status=3)["findings"][0][
        "smaller_batch_helps"
    ]


# The setting, where it stops, its peak in GiB, and what the first finding must say.
ORIGINALS = {
    "recsys_dssm": ("data.batch_size=1", "optimizer", 7.9, "dense_optimizer_state", "1,300,000-wide"),
}


@pytest.mark.parametrize("case", matrix([(case,) for case in CASES], ("recsys_dssm",)))
def test_the_original_is_planned_at_its_full_size_in_little_memory(tmp_path, case):
    setting, phase, gibibytes, kind, words = ORIGINALS[case]
    done = command("train.py", f"case={case}", "size=source", "bug=original", "plan=true", setting, f"out={tmp_path}")
    assert done.returncode == 3, done.stderr
    result = result_of(tmp_path)
    assert result["memory"]["stopped_in"] == phase
    assert peak(result) == pytest.approx(gibibytes * GiB, rel=0.1)
    assert result["memory"]["peak_rss_bytes"] < 1.2 * GiB
    assert result["findings"][0]["kind"] == kind
    assert words in result["findings"][0]["cause"]
    assert words in (tmp_path / "report.html").read_text()
