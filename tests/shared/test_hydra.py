"""What someone who knows Hydra does on the first day."""

import csv
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from helpers import EXPERIMENT, ROOT, command, matrix, result_of, train

import oomkit
from oomkit import InputError
from oomkit.cli import main
from oomkit.config.build import build
from oomkit.config.compose import train_config

SMALL = "case=latent_space", "size=smoke", "trainer.max_steps=3"


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Writes a file into the user's folder of configs."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (path := tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return tmp_path / "conf"

    return write


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    """No test here looks at the report, whose pictures take a quarter of a short run."""
    monkeypatch.setattr("oomkit.report.embedded", lambda draw: "")


def table(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))


def test_an_experiment_chooses_groups_and_interpolates_its_folder(mine):
    folder = mine("experiment/mine.yaml", EXPERIMENT)
    assert main(["train", "--config-dir", str(folder), "+experiment=mine", "trainer.max_steps=3"]) == 0
    stored = yaml.safe_load(Path("runs/latent_space-3/config.yaml").read_text())
    assert (stored["recipe"], stored["model"]["node_bias"], stored["model"]["dim"]) == ("tuned", True, 3)
    assert sorted(path.name for path in Path().iterdir()) == ["conf", "runs"]


def test_the_command_line_overrules_an_experiment(mine):
    config = train_config(
        ["experiment=mine", "recipe=reference", "model.dim=5"], mine("experiment/mine.yaml", EXPERIMENT)
    )
    assert (config["model"]["node_bias"], Path(config["out"]).name) == (False, "latent_space-5")


@pytest.mark.parametrize(
    "text", ["defaults: [{override /bug: [dense_input, unstable_loss]}]", "bug: [unstable_loss, dense_input]"]
)
def test_an_experiment_takes_a_list_of_flags_and_own_files_switch_the_size_off(mine, text):
    folder = mine("experiment/mine.yaml", f"# @package _global_\n{text}\ndata: {{train: a.csv}}")
    config = train_config(["+experiment=mine"], folder)
    assert config == train_config(["bug=[dense_input,unstable_loss]", "data.train=a.csv"])
    assert "generated" not in config["data"]


@pytest.mark.parametrize(("text", "message"), [("data: {batchsize: 3}", "data.batch_size"), ("seed: -1", "at least 0")])
def test_an_experiment_is_checked_like_the_command_line(mine, text, message):
    with pytest.raises(InputError, match=message):
        train_config(["+experiment=mine"], mine("experiment/mine.yaml", f"# @package _global_\n{text}"))


def test_a_primary_config_of_ones_own_builds_on_train(mine, capsys):
    folder = mine("top.yaml", "defaults: [train, _self_, {override case: ocr_crnn}]\nseed: 7")
    assert main(["train", "-cd", str(folder), "--config-name", "top", "--cfg", "recipe=tuned", "-p", "data"]) == 0
    data = yaml.safe_load(capsys.readouterr().out)
    assert (data["seed"], data["channels"]) == (7, 1)


def test_info_lists_the_files_that_apply():
    # In a process of its own, since Hydra prints this through logging, which it sets up for the whole process.
    done = command("train.py", "--info", "defaults", "case=latent_space", "bug=original", "logger=csv")
    assert all(name in done.stdout for name in ("size/latent_space/demo", "bug/latent_space/all_pairs", "logger/csv"))


def test_values_interpolate_and_a_deleted_shared_setting_has_its_default():
    config = train_config(["size=source", "~memory.budget", "seed=4", "model.dim=${seed}", "out=runs/${case}-${seed}"])
    assert (config["memory"]["budget"], config["model"]["dim"]) == (None, 4)
    assert Path(config["out"]).name == "recsys_dssm-4"


def test_a_case_may_keep_its_recipes_sizes_and_flags_in_its_one_file(mine):
    text = """# @package _global_
task: {_target_: latent_space.LinkPredictor}
data: {_target_: latent_space.Graph}
optimizer: {_target_: torch.optim.Adam, lr: 1.0, eps: 0.1}
recipes: {reference: {}, tuned: {optimizer: {_target_: torch.optim.SGD, lr: 2.0}}}
sizes: {demo: {}, source: {data: {batch_size: 3}}}
bugs: {slow: {about: a low rate, set: {optimizer: {lr: 0.5}}}}
original: {seed: 7}
"""
    folder = mine("case/inline.yaml", text)
    assert train_config(["case=inline", "recipe=tuned"], folder)["optimizer"] == {
        "_target_": "torch.optim.SGD",
        "lr": 2,
    }
    posted = train_config(["case=inline", "size=source", "bug=original"], folder)
    assert (posted["optimizer"]["lr"], posted["data"]["batch_size"], posted["seed"]) == (0.5, 3, 7)


def test_a_target_is_built_as_hydra_builds_it():
    assert build({"_target_": "torch.nn.Dropout", "_args_": [0.1]}, "model").p == 0.1
    layers = build(
        {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "torch.nn.ELU", "_args_": [3]}]}, "model"
    )
    assert layers[0].alpha == 3
    inner = {"_target_": "torch.nn.ReLU"}
    assert build({"_target_": "builtins.dict", "_recursive_": False, "part": inner}, "model") == {"part": inner}


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "\\${oc.env:HOME}", "???"])
def test_building_interpolates_no_text(text):
    assert build({"_target_": "builtins.dict", "names": [text], "name": text}, "data") == {
        "names": [text],
        "name": text,
    }


def test_a_case_may_build_on_one_of_ours_and_write_numbers_with_an_exponent(mine):
    text = "# @package _global_\ndefaults: [recsys_dssm, _self_]\nloss: {negatives: 7}\n"
    folder = mine("case/child.yaml", text + "recipes: {slow: {optimizer: {dense: {lr: 1e-5}}}}")
    slow, tuned = (train_config(["case=child", f"recipe={recipe}"], folder) for recipe in ("slow", "tuned"))
    assert (slow["optimizer"]["dense"]["lr"], slow["loss"]["negatives"]) == (1e-5, 7)
    assert tuned | {"case": "recsys_dssm"} == train_config(["recipe=tuned"])


def test_lightning_s_own_callbacks_work_and_a_refused_run_frees_its_folder(tmp_path):
    train(tmp_path, *SMALL, "~schedule", "+schedule._target_=torch.optim.lr_scheduler.StepLR", status=2)
    stop = "+callbacks.stop={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_auc,min_delta:9,patience:1}"
    bar = "+callbacks.bar._target_=pytorch_lightning.callbacks.TQDMProgressBar"
    result = train(tmp_path, "case=latent_space", "trainer.max_epochs=9", stop, bar, "+callbacks.none=null")
    assert result["metrics"]["best_epoch"] == 2


def test_another_optimizer_and_a_logger_survive_a_move_and_a_resume(tmp_path):
    settings = "optimizer._target_=torch.optim.SGD", "~optimizer.eps", "optimizer.lr=0.01", "logger=csv"
    train(tmp_path / "run", *SMALL, *settings)
    moved = Path(shutil.move(tmp_path / "run", tmp_path / "moved"))
    train(moved, f"resume={moved}", "trainer.max_steps=5")
    assert torch.load(moved / "checkpoints" / "last.ckpt")["optimizer_states"][0]["param_groups"][0]["momentum"] == 0
    for version in ("version_0", "version_1"):
        assert "val_auc" in (moved / "csv" / version / "metrics.csv").read_text()
        assert yaml.safe_load((moved / "csv" / version / "hparams.yaml").read_text())["optimizer"]["lr"] == 0.01
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_the_scores_and_the_hyperparameters(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, *SMALL, "logger=tensorboard")
    folder = tmp_path / "tensorboard" / "version_0"
    assert "val_auc" in events.EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    assert yaml.safe_load((folder / "hparams.yaml").read_text())["model"]["dim"] == 2


COSINE = "CosineAnnealingLR", "", 3, 0
PLATEAU = "ReduceLROnPlateau", ",patience:0,threshold:100", 3, 0.1
SCHEDULERS = [COSINE, PLATEAU, ("OneCycleLR", ",max_lr:0.003", "null", 0), ("StepLR", ",step_size:4", 3, 0.1)]


@pytest.mark.parametrize(("name", "more", "batches", "factor"), matrix(SCHEDULERS, COSINE, PLATEAU))
def test_any_scheduler_of_torch_is_told_the_length_of_the_run(tmp_path, name, more, batches, factor):
    schedule = f"+schedule={{_target_:torch.optim.lr_scheduler.{name}{more}}}"
    train(tmp_path, "~schedule", schedule, "trainer.max_epochs=2", f"trainer.limit_train_batches={batches}")
    dense = torch.load(tmp_path / "checkpoints" / "last.ckpt")["optimizer_states"][0]["param_groups"][1]
    assert dense["lr"] == pytest.approx(0.003 * factor, abs=1e-5)
    assert train_config([f"resume={tmp_path}"])["schedule"].keys().isdisjoint({"warmup", "decay"})


def test_a_sweep_takes_names_as_typed_and_cfg_only_prints_its_jobs(capsys):
    settings = "data.train=один.csv,2024_01", "data.columns=[#1 id,товар]", "bug=null,[dense_input,unstable_loss]"
    assert main(["train", "-m", "--cfg", *settings, "out=a,b"]) == 0
    jobs = list(yaml.safe_load_all(capsys.readouterr().out))
    assert [(Path(job["data"]["train"]).name, len(job["bug"])) for job in jobs] == [
        (name, flags) for name in ("один.csv", "2024_01") for flags in (0, 2)
    ]
    assert all(job["data"]["columns"] == ["#1 id", "товар"] and job["out"].endswith("a,b") for job in jobs)


def test_a_bad_setting_of_a_later_job_is_refused_before_the_first(tmp_path, capsys):
    status = main(["train", "-m", "case=siamese_lstm,cluster_lstm", "model.hidden=8,0", f"out={tmp_path}"])
    assert (status, "at least 1" in capsys.readouterr().err, (tmp_path / "0").exists()) == (2, True, False)


@pytest.fixture
def sweep_in_this_process(monkeypatch, capsys):
    """Stands in for `command`, and runs the jobs here too: each new process takes seconds to import torch."""

    def run(script, *arguments):
        status = main(["train", *arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    def run_job(words):
        assert words[:3] == [sys.executable, "-m", "oomkit"]
        return main(words[3:]), False

    monkeypatch.setattr("oomkit.runs.sweep._run_passing_signals_on", run_job)
    return run


LAUNCHERS = [("basic", False), ("basic", True), ("joblib", True), ("submitit_local", True)]


@pytest.mark.parametrize(("launcher", "new_processes"), matrix(LAUNCHERS, ("basic", False)))
def test_a_launcher_gives_each_job_its_folder_and_the_sweep_its_table(tmp_path, request, launcher, new_processes):
    out = tmp_path / "a, б"
    run = command if new_processes else request.getfixturevalue("sweep_in_this_process")
    done = run("train.py", "-m", f"hydra/launcher={launcher}", *SMALL, "recipe=reference,tuned", f"out={out}")
    assert done.returncode == 0, done.stderr
    rows = table(out)
    assert [row["recipe"] for row in rows] == ["reference", "tuned"] and "size" not in rows[0]
    assert [float(row["val_auc"]) for row in rows] == [result_of(out / job)["metrics"]["val_auc"] for job in "01"]
    assert f"{float(rows[1]['val_auc']):.4f}" in done.stdout.partition("tensors  RSS")[2]
    assert main(["train", "-m", *SMALL, f"out={out}"]) == 2


@pytest.mark.slow
def test_optuna_seeks_the_best_score_and_goes_on_past_a_job_over_its_budget(tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=0"
    space = "optimizer.lr=interval(0.1,1)", "memory.budget=2KiB,1GiB"
    done = command("train.py", "-m", *search, *SMALL, *space, f"out={tmp_path}")
    assert done.returncode == 0, done.stderr
    rows = table(tmp_path)
    assert len(rows) == 4 and {row["status"] for row in rows} == {"ok", "over_budget"}
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert found["best_value"] == max(float(row["val_auc"] or 0) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_sigterm_to_a_sweep_saves_the_jobs_under_way_and_starts_no_other(tmp_path, launcher):
    settings = "size=smoke", "seed=1,2,3", "trainer.max_epochs=9999", "patience=null", f"out={tmp_path}"
    parallel = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"] if launcher == "joblib" else []
    jobs = "01" if parallel else "0"
    with subprocess.Popen([sys.executable, ROOT / "train.py", "--multirun", *parallel, *settings]) as sweep:
        while not all((tmp_path / job / "checkpoints" / "last.ckpt").exists() for job in jobs) and sweep.poll() is None:
            time.sleep(0.1)
        sweep.terminate()
    assert sweep.returncode == 143
    assert all(result_of(tmp_path / job)["status"] == "interrupted" for job in jobs)
    assert not (tmp_path / "2" / "config.yaml").exists()


@pytest.mark.slow
def test_each_job_of_a_sweep_has_ranks_of_its_own(tmp_path):
    done = command("train.py", "-m", *SMALL, "trainer.devices=1,2", "trainer.accelerator=cpu", f"out={tmp_path}")
    assert done.returncode == 0, done.stderr
    assert [torch.load(tmp_path / job / "checkpoints" / "last.ckpt")["processes"] for job in "01"] == [1, 2]
    assert json.loads((tmp_path / "1" / "job.json").read_text())["exit_status"] == 0


OPTIMIZER_KEYS = [("latent_space", "optimizer"), ("recsys_dssm", "optimizer.dense")]


@pytest.mark.parametrize(("case", "key"), OPTIMIZER_KEYS)
def test_the_optimizer_group_replaces_the_cases_own_with_its_arguments(case, key):
    optimizer = train_config([f"case={case}", "recipe=tuned", "optimizer=sgd", f"{key}.lr=0.02"])["optimizer"]
    assert optimizer.get("dense", optimizer) == {"_target_": "torch.optim.SGD", "lr": 0.02, "momentum": 0.9}


@pytest.mark.parametrize(("case", "key"), matrix(OPTIMIZER_KEYS, ("latent_space", "optimizer")))
def test_a_run_with_an_optimizer_of_the_group_is_resumed_with_that_one_alone(tmp_path, case, key):
    train(tmp_path, f"case={case}", "recipe=tuned", "optimizer=sgd", f"{key}.lr=0.02", "trainer.max_steps=2")
    train(tmp_path, f"resume={tmp_path}", "optimizer=adam", status=2)
    assert train(tmp_path, f"resume={tmp_path}", "trainer.max_steps=3")["metrics"]["steps"] == 3


@pytest.mark.slow
def test_a_sweep_takes_a_group_together_with_a_value_inside_it(tmp_path):
    done = command("train.py", "-m", *SMALL, "optimizer=glob(sgd)", "optimizer.lr=0.1,0.2", f"out={tmp_path}")
    assert done.returncode == 0, done.stderr
    stored = [yaml.safe_load((tmp_path / job / "config.yaml").read_text())["optimizer"] for job in "01"]
    assert stored == [{"_target_": "torch.optim.SGD", "lr": lr, "momentum": 0.9} for lr in (0.1, 0.2)]


def test_training_from_a_hydra_app_of_the_users_leaves_that_app_as_it_was(mine):
    with hydra.initialize_config_dir(str(mine("app.yaml", "width: 3")), version_base="1.3"):
        assert oomkit.train(*SMALL, "out=run")["status"] == "ok"
        assert hydra.compose("app") == {"width": 3}


def test_nothing_imports_a_private_module_of_hydra():
    assert [path for path in (ROOT / "oomkit").rglob("*.py") if "hydra._internal" in path.read_text()] == []


@pytest.mark.slow
def test_a_sweep_takes_several_cases(tmp_path):
    done = command(
        "train.py", "-m", "case=latent_space,recsys_dssm", "size=smoke", "trainer.max_steps=1", f"out={tmp_path}"
    )
    assert done.returncode == 0, done.stderr
    cases = [yaml.safe_load((tmp_path / job / "config.yaml").read_text())["case"] for job in "01"]
    assert cases == ["latent_space", "recsys_dssm"]
