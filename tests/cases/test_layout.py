"""A case's lesson stands alone, and what `tuned` adds comes in from outside."""

import pytest
from helpers import CASES, command, train

import oomkit
from oomkit.config.compose import train_config
from oomkit.config.extras import with_extras

ALONE = """
import importlib, sys
for case in sys.argv[1:]:
    importlib.import_module(f"{case}.fix")
    ours = {name for name in sys.modules if name.startswith(case)}
    assert ours == {case, f"{case}.fix"}, ours
unwanted = {"oomkit", "pytorch_lightning", "lightning", "hydra", "numba", "pyarrow"} & sys.modules.keys()
assert not unwanted, unwanted
"""


def test_importing_a_fix_loads_neither_lightning_nor_oomkit():
    done = command("-c", ALONE, *CASES)
    assert done.returncode == 0, done.stderr


def sections(*settings):
    config = train_config(list(settings))
    return {name: with_extras(config, name) for name in ("task", "data", "model")}


@pytest.mark.parametrize(
    ("case", "setting", "section", "subclass"),
    [
        ("recsys_dssm", "task.shortlist=50", "task", "TunedRecommender"),
        ("latent_space", "task.rerank=true", "task", "RerankingLinkPredictor"),
        ("latent_space", "data.walk=0.5", "data", "WalkingGraph"),
        ("ocr_crnn", "task.flat_start=true", "task", "FlatStartReader"),
        ("ocr_crnn", "data.rendered_lines=null", "data", "FewTextLines"),
    ],
)
def test_a_setting_of_tuned_brings_its_subclass_into_the_reference_recipe(case, setting, section, subclass):
    plain, changed = sections(f"case={case}"), sections(f"case={case}", setting)
    assert plain[section]["_target_"] == CASES[case][section]["_target_"]
    assert setting.partition("=")[0].partition(".")[2] not in plain[section]
    assert changed[section]["_target_"] == f"{case}.{subclass}"


def test_such_a_setting_is_refused_beside_a_class_that_cannot_take_it():
    with pytest.raises(oomkit.InputError, match=r"task\.rerank needs latent_space\.RerankingLinkPredictor"):
        sections("case=latent_space", "bug=retain_graph", "task.rerank=true")


def test_a_table_whose_gradient_is_factored_refuses_an_optimizer_that_would_never_see_it(tmp_path, capsys):
    train(tmp_path, "recipe=tuned", "optimizer.sparse._target_=recsys_dssm.RowwiseAdagrad", status=2)
    assert "this optimizer would pass over" in capsys.readouterr().err
