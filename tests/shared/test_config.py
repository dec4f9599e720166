import ast
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from helpers import CASES, ROOT, command, result_of, train

from oomkit import InputError
from oomkit.cli import main
from oomkit.config.compose import sweep, train_config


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
        ("bug=all_pairs", "no flag of recsys_dssm.*dense_input"),
        ("bug=dense_input recipe=tuned", "do not go with"),
        ("memory.budget=11", "unit"),
        ("memory.budget=lots", "11GiB"),
        ("memory=8GiB", "memory.budget"),
        ("~memory.budget", "=null"),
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


def test_a_sweep_is_the_product_of_its_values():
    jobs = sweep(["seed=range(2)", "recipe=reference,tuned", "bug=[a,b]", "out=a,b"])
    assert len(jobs) == 4
    assert jobs[-1] == ["seed=1", "recipe=tuned", "bug=[a,b]", "out=a,b"]


def test_multirun_gives_each_job_its_folder(tmp_path):
    done = command("train.py", "--multirun", "size=smoke", "seed=1,2", "trainer.max_steps=3", f"out={tmp_path}")
    assert done.returncode == 0, done.stderr
    assert len({result_of(tmp_path / job)["metrics"]["train_loss"] for job in "01"}) == 2


def test_a_sweep_takes_names_as_typed_and_cfg_only_prints_its_jobs(capsys):
    assert main(["train", "-m", "--cfg", "data.train=один.csv,два.csv", "data.columns=[#1 id,товар]"]) == 0
    jobs = [job["data"] for job in yaml.safe_load_all(capsys.readouterr().out)]
    assert [Path(job["train"]).name for job in jobs] == ["один.csv", "два.csv"]
    assert all(job["columns"] == ["#1 id", "товар"] for job in jobs)


def test_sigterm_to_a_sweep_saves_the_job_under_way_and_starts_no_other(tmp_path):
    settings = "size=smoke", "seed=1,2", "trainer.max_epochs=9999", "patience=null", f"out={tmp_path}"
    with subprocess.Popen([sys.executable, ROOT / "train.py", "--multirun", *settings]) as sweep:
        while not (tmp_path / "0" / "checkpoints" / "last.ckpt").exists() and sweep.poll() is None:
            time.sleep(0.1)
        sweep.terminate()
    assert sweep.returncode == 143
    assert result_of(tmp_path / "0")["status"] == "interrupted"
    assert not (tmp_path / "1").exists()


def test_help_and_config_errors_come_before_torch_is_imported():
    script = "import sys; from oomkit.cli import main; print(main(['train', '--help']), main(['train', 'seed=x']))\n"
    output = command("-c", script + "print('torch' in sys.modules)").stdout
    assert output.split()[-3:] == ["0", "2", "False"]
    for case, declared in CASES.items():
        assert all(word in output for word in (case, *declared["recipes"], *declared["bugs"]))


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
def test_imports_run_in_one_direction(package):
    for path in (ROOT / package).rglob("*.py"):
        for name in imports(path):
            top = name.partition(".")[0]
            assert top == package or top not in CASES, f"{path} imports another case"
            assert "bugs" not in name.split("."), f"{path} names bugs.py"
            assert top not in ("hydra", "omegaconf") or path.parent.name == "config", f"{path} knows Hydra"
            assert top != "oomkit" or path.name != "model.py", f"{path} cannot be lifted"
