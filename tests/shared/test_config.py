import ast
import json
import sys
import tomllib
from unittest import mock

import hydra
import pytest
from helpers import CASES, ROOT, command, train
from hydra.core.config_store import ConfigStore

from oomkit import InputError
from oomkit.config.compose import Composer, train_config
from oomkit.training import device

SMALL = "case=latent_space", "size=smoke", "trainer.max_steps=3"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.batch_size=-1", "at least 1"),
        ("optimizer.dense.lr=nan", "above 0"),
        ("seed=abc", "whole number"),
        ("data.batchsize=3", "Did you mean data.batch_size"),
        ("+typo=3", "no setting typo"),
        ("case=nope", "recsys_dssm"),
        ("recipe=fast", "reference, tuned"),
        ("recipe=1", "reference, tuned"),
        ("bug=1", "no flag of recsys_dssm"),
        ("bug=all_pairs", "no flag of recsys_dssm.*dense_input"),
        ("bug=dense_input recipe=tuned", "do not go with"),
        ("memory.budget=11", "unit"),
        ("memory.budget=lots", "11GiB"),
        ("memory=8GiB", "memory.budget"),
        ("~optimizer.dense.eps", "no setting optimizer.dense.eps"),
        ("+experiment=nope", "Choose from: .*crash"),
        ("trainer.logger=csv", "Try logger=csv"),
        ("seed=1,2", "--multirun"),
        ("seed=(", "cannot be read"),
        ("clicks.csv", "key=value"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cure(settings, message):
    with pytest.raises(InputError, match=message):
        train_config(settings.split())


@pytest.mark.parametrize("setting", ["+model.typo=3", "+loss.typo=3", "+optimizer.dense.typo=3", "+trainer.typo=3"])
def test_an_unknown_argument_is_bad_input_and_leaves_no_run(tmp_path, capsys, setting):
    train(tmp_path / "run", setting, status=2)
    assert "typo" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["a,b=c (1) [x] #2.csv", "клики é.csv", "2024_01", "~old.csv", "${oc.env:HOME}"])
def test_a_path_is_taken_as_typed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train_config([f"data.train={name}"])["data"]["train"] == str(tmp_path / name)


def test_columns_take_any_header():
    assert train_config(["data.columns=[#1 String,'a,b',товар,4]"])["data"]["columns"] == [
        "#1 String",
        "a,b",
        "товар",
        4,
    ]


def test_a_swapped_part_drops_the_old_arguments_and_the_command_line_wins():
    config = train_config(["recipe=tuned", "size=smoke", "data.batch_size=7"])
    assert "negatives" not in config["loss"]
    assert config["data"]["batch_size"] == 7


def test_help_and_config_errors_come_before_torch_is_imported():
    script = "import sys; from oomkit.cli import main; print(main(['train', '--help']), main(['train', 'seed=x']))\n"
    output = command("-c", script + "print('torch' in sys.modules)").stdout
    assert output.split()[-3:] == ["0", "2", "False"]
    for case, declared in CASES.items():
        assert all(word in output for word in (case, "reference, tuned", *declared["bugs"]))


def test_the_memory_package_loads_neither_lightning_nor_hydra():
    script = "import sys, json, oomkit.memory; print(json.dumps(list(sys.modules)))"
    loaded = {name.partition(".")[0] for name in json.loads(command("-c", script).stdout)}
    assert "torch" in loaded
    assert not loaded & {"pytorch_lightning", "hydra", "omegaconf", "pyarrow", "scipy", "matplotlib"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ["oomkit", *CASES])
def test_no_code_names_a_bug_and_a_model_can_be_lifted(package):
    for path in (ROOT / package).rglob("*.py"):
        for name in imports(path):
            top = name.partition(".")[0]
            assert "bugs" not in name.split("."), f"{path} names bugs.py"
            assert top != "oomkit" or path != ROOT / package / "model.py", f"{path} cannot be lifted"


@pytest.mark.parametrize("case", CASES)
def test_a_fix_is_short_and_imports_only_torch_and_the_standard_library(case):
    path = ROOT / case / "fix.py"
    assert {name.partition(".")[0] for name in imports(path)} - sys.stdlib_module_names == {"torch"}
    assert len(path.read_text().splitlines()) <= 100


def test_a_wheel_has_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (path.parent.relative_to(ROOT) for top in ("oomkit", *CASES) for path in (ROOT / top).rglob("*.py"))
    assert {".".join(folder.parts) for folder in folders} == set(listed) - {"oomkit.configs", "oomkit.docs"}


def test_a_case_s_own_file_stays_the_default_beside_a_recipe_with_dotted_keys(tmp_path):
    (tmp_path / "case").mkdir()
    text = "# @package _global_\ndefaults: [latent_space, _self_]\nrecipes: {deep: {model.dim: 7}}\n"
    (tmp_path / "case" / "mine.yaml").write_text(text)
    composer = Composer("train", tmp_path)
    dims = [composer.compose(["case=mine", *more]).config["model"]["dim"] for more in ([], ["recipe=deep"])]
    assert dims == [2, 7]


def test_a_run_s_config_takes_one_pass_of_hydra_and_leaves_nothing_in_its_store(tmp_path):
    train(tmp_path, *SMALL, "optimizer=sgd")
    for settings in (SMALL, [f"resume={tmp_path}"], [f"init_from={tmp_path}"]):
        with mock.patch("hydra.compose", wraps=hydra.compose) as compose:
            train_config(settings)
        assert compose.call_count == 1
    assert ConfigStore.instance().repo.keys().isdisjoint({"case", "earlier", "optimizer"})


def test_an_edit_of_the_user_s_own_file_is_seen_by_the_next_command(tmp_path):
    (tmp_path / "case").mkdir()
    for dim in (3, 4):
        text = f"# @package _global_\ndefaults: [latent_space, _self_]\nsizes: {{demo: {{model.dim: {dim}}}}}\n"
        (tmp_path / "case" / "mine.yaml").write_text(text)
        assert train_config(["case=mine"], tmp_path)["model"]["dim"] == dim


def test_patience_warns_once_where_the_last_epoch_is_kept_but_not_from_trained_weights(tmp_path, notes):
    train(tmp_path / "first", *SMALL, "patience=1")
    train(tmp_path / "first", f"resume={tmp_path / 'first'}", "trainer.max_steps=4")
    train(tmp_path / "second", f"init_from={tmp_path / 'first'}", "patience=2", "trainer.max_steps=1")
    assert [note.partition(":")[0] for note in notes if note.startswith("patience")] == ["patience=1 has no effect"]


@pytest.mark.parametrize(("case", "warnings"), [("recsys_dssm", 1), ("latent_space", 0)])
def test_triton_warns_once_if_the_model_has_no_such_kernel(tmp_path, monkeypatch, notes, case, warnings):
    monkeypatch.setattr(device, "find_spec", lambda name: True)
    short = "trainer.max_epochs=2", "trainer.limit_train_batches=1", "trainer.limit_val_batches=1"
    train(tmp_path, f"case={case}", "triton=true", "trainer.accelerator=cpu", *short)
    assert sum(note.startswith("triton=true has no effect") for note in notes) == warnings
