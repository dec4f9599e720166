"""Every flag of every case: its symptom, and its plan."""

import json
import math
from functools import cache

import numpy as np
import pytest
import torch
from helpers import CASES, RECIPES, command, kinds, matrix, result_of, train

from oomkit.config.build import build_data, build_task
from oomkit.config.compose import train_config
from oomkit.support.units import GiB

# Small enough to run for real, and large enough that a plan skips the tensors that matter.
MIDDLING = {
    "recsys_dssm": "data.generated.users=40000 data.generated.clicks=60000 model.width=64 data.batch_size=256",
    "latent_space": "data.generated.nodes=1500",
    "siamese_lstm": "data.generated.words=200000 data.generated.dim=64 data.generated.longest=60 data.batch_size=16",
    "ocr_crnn": "data.height=50 data.generated.val=48 data.generated.width=120",
    "cluster_lstm": "model.hidden=64 data.batch_size=48 data.generated.count=480",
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


def nan_for_a_far_pair(run, case, bug):
    return math.isnan(built(case, bug)[0].loss.likelihood.nll(torch.tensor(-200.0), torch.tensor(0.0)))


def last_graph_stays_alive(run, case, bug):
    """It matters beside the dense loss, whose graph is large."""
    flags = "bug=all_pairs" if bug == "null" else f"bug=[all_pairs,{bug}]"
    return "graph_growth" in kinds(run(case, flags, "plan=true", "memory.budget=1MiB", status=3))


def vector_depends_on_the_padding(run, case, bug):
    task, data = built(case, bug)
    corpus = data.splits["train"].corpus
    texts = np.array([corpus.lengths.argmin(), corpus.lengths.argmax()])
    alone, padded = (task.eval().model.encode(corpus.batch(texts[:count]))[0] for count in (1, 2))
    return not torch.allclose(alone, padded, atol=1e-6)


def image_depends_on_its_batch(run, case, bug):
    model, images, widths = built(case, bug)[0].model.eval(), torch.randn(2, 3, 24, 64), torch.tensor([64, 64])
    return not torch.allclose(model(images, widths)[0][:1], model(images[:1], widths[:1])[0], atol=1e-5)


def loss_depends_on_the_padding(run, case, bug):
    loss, log_probs = built(case, bug)[0].loss, torch.randn(1, 9, 3).log_softmax(2)
    bare, padded = (
        loss(log_probs, torch.tensor([9]), torch.tensor([text]), torch.tensor([2])) for text in ([1, 2], [1, 2, 0])
    )
    return not torch.allclose(bare, padded)


def fifth_gate_has_no_gradient(run, case, bug):
    task, data = built(case, bug)
    inputs, lengths, _ = next(iter(data.train_dataloader()))
    task.model.double()(inputs.double(), lengths).sum().backward()
    return task.model.from_input.weight.grad.chunk(5)[4].abs().max() < 1e-14


def changes(metric, but_not=None):
    """The run is the fixed one in every other way, so a changed figure is the flag's doing."""

    def symptom(run, case, bug):
        flagged, fixed = run(case, f"bug={bug}")["metrics"], run(case)["metrics"]
        assert but_not is None or flagged[but_not] == fixed[but_not]
        return flagged[metric] != fixed[metric]

    return symptom


def finds(kind):
    """Even with no budget to pass."""
    return lambda run, case, bug: kind in kinds(run(case, f"bug={bug}"))


SYMPTOMS = {
    ("recsys_dssm", "dense_input"): overflows("dense_input"),
    ("recsys_dssm", "dense_optimizer"): overflows("dense_optimizer_state"),
    ("recsys_dssm", "unstable_loss"): infinite_loss_for_a_perfect_miss,
    ("latent_space", "all_pairs"): overflows("pairwise_tensor"),
    ("latent_space", "retain_graph"): last_graph_stays_alive,
    ("latent_space", "unstable_loss"): nan_for_a_far_pair,
    ("siamese_lstm", "flatten_head"): overflows("wide_layer"),
    ("siamese_lstm", "resident_vectors"): overflows("frozen_table"),
    ("siamese_lstm", "unmasked_padding"): vector_depends_on_the_padding,
    ("ocr_crnn", "val_keeps_graphs"): finds("graph_growth"),
    ("ocr_crnn", "no_eval_mode"): changes("val_loss", but_not="train_loss"),
    ("ocr_crnn", "no_zero_grad"): changes("train_loss"),
    ("ocr_crnn", "gru_over_batch"): image_depends_on_its_batch,
    ("ocr_crnn", "padded_targets"): loss_depends_on_the_padding,
    ("cluster_lstm", "distance_cube"): overflows("pairwise_tensor"),
    ("cluster_lstm", "val_with_grad"): finds("grad_in_eval"),
    ("cluster_lstm", "identity_average"): fifth_gate_has_no_gradient,
}
FLAGS = [(case, flag) for case in CASES for flag in CASES[case]["bugs"]]


@pytest.mark.parametrize(("case", "flag"), FLAGS)
def test_the_symptom_appears_with_the_flag_and_is_absent_without_it(run, case, flag):
    symptom = SYMPTOMS[case, flag]
    assert symptom(run, case, flag)
    assert not symptom(run, case, "null")


def test_a_run_says_which_defects_are_back(tmp_path, notes):
    train(tmp_path, "case=latent_space", "bug=[retain_graph,all_pairs]", "trainer.max_steps=1")
    told = [note for note in notes if note.startswith("bug=")]
    assert told == [
        f"bug={flag}: {CASES['latent_space']['bugs'][flag]['about']}." for flag in ("all_pairs", "retain_graph")
    ]


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("recsys_dssm", "tuned"), ("latent_space", "tuned")))
def test_fixed_recipes_get_no_findings_and_their_plan_is_within_5_percent(run, case, recipe):
    settings = [f"recipe={recipe}"] * (recipe != "reference")
    real, plan = run(case, *settings), run(case, *settings, "plan=true")
    assert real["findings"] == plan["findings"] == plan["memory"]["uncertain"] == []
    assert peak(plan) == pytest.approx(peak(real), rel=0.05)


@pytest.mark.parametrize(("case", "flag"), matrix(FLAGS, ("recsys_dssm", "dense_input")))
def test_the_plan_of_a_flag_is_within_5_percent(run, case, flag):
    assert peak(run(case, f"bug={flag}", "plan=true")) == pytest.approx(peak(run(case, f"bug={flag}")), rel=0.05)


@pytest.mark.slow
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
    "latent_space": ("seed=0", "forward", 40.4, "pairwise_tensor", "25059 × 25059 × 2"),
    "siamese_lstm": ("seed=0", "optimizer", 7.8, "wide_layer", "180,000-wide"),
    "ocr_crnn": (
        "trainer.limit_val_batches=30",
        "validation",
        0.16 + 30 * 0.30,
        "graph_growth",
        "passes 4 GiB at validation batch",
    ),
    # The posted program needs 21 GiB. Here the unused weighted sum drops one tensor a step.
    "cluster_lstm": ("seed=0", "validation", 18.6, "pairwise_tensor", "768 × 128 × 768"),
}


def full_size(case, *settings):
    return f"case={case}", "size=source", "plan=true", *settings


IN_TURN = """
import json, sys
from oomkit.cli import main
print(json.dumps([main(["train", *settings]) for settings in json.loads(sys.argv[1])]))
"""


def test_all_five_originals_are_planned_at_their_full_size_in_little_memory_and_crash_as_posted(tmp_path):
    plans = [full_size(case, "bug=original", ORIGINALS[case][0], f"out={tmp_path / case}") for case in CASES]
    done = command("-c", IN_TURN, json.dumps(plans))  # in one process of their own, whose RSS is theirs alone
    assert done.stdout.splitlines()[-1] == json.dumps([3] * 5), done.stderr
    for case in CASES:
        _, phase, gibibytes, kind, words = ORIGINALS[case]
        result = result_of(tmp_path / case)
        assert result["memory"]["stopped_in"] == phase, case
        assert peak(result) == pytest.approx(gibibytes * GiB, rel=0.15 if case == "latent_space" else 0.1), case
        assert result["memory"]["peak_rss_bytes"] < 1.5 * GiB, case  # with the imports of all the cases so far
        assert result["findings"][0]["kind"] == kind, case
        assert words in result["findings"][0]["cause"]
        assert words in (tmp_path / case / "report.html").read_text()


@pytest.mark.parametrize("case", matrix(CASES, "latent_space"))
def test_on_a_card_of_the_posters_size_the_original_does_not_fit_and_its_fix_does(tmp_path, capsys, case):
    for variant, status in (("bug=original", 3), ("recipe=reference", 0)):
        train(tmp_path / str(status), *full_size(case, variant, "memory.gpu=t4"), status=status)
        assert "the t4's" in "".join(capsys.readouterr())
