"""A plan changes no file of the user's, with each layer that the system may lack taken away in turn."""

import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from helpers import ROOT, matrix

from oomkit.check.remedies import trial
from oomkit.check.sandbox import landlock
from oomkit.cli import main
from oomkit.units import GiB

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="this system has no Landlock")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "a, b: c"
    for root in (folder, tmp_path / "elsewhere"):
        (root / "old" / "deep").mkdir(parents=True)
        for name in ("log.txt", "gone.txt", "moved.txt", "x.npy", "t.csv", "t.parquet", "m.safetensors", "old/deep/a"):
            (root / name).write_text("mine\n")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def overlay(folder):
    cover = "from oomkit.check.sandbox.overlay import *; assert cover([os.getcwd()], [], Path('../trial').resolve())"
    if subprocess.run([sys.executable, "-c", cover], env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode:
        pytest.skip("this system allows no overlay")


@pytest.fixture
def no_overlay(monkeypatch):
    monkeypatch.setattr(trial, "_folders_at_stake", lambda *_: [])


@pytest.fixture
def no_barrier(monkeypatch, no_overlay):
    monkeypatch.setattr(landlock, "version", lambda: 0)


def contents(folder):
    roots = folder, folder.with_name("elsewhere")
    paths = [path for root in roots for path in root.rglob("*")]
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode, path.stat().st_mtime) for path in paths}


def plan(folder, script, status=0):
    """The report, once it is known that nothing has changed and nothing is left behind."""
    (folder / "script.py").write_text(script)
    before = contents(folder)
    assert main(["check", "--budget", "64GiB", "--json", "report.json", "script.py"]) == status
    report = json.loads((folder / "report.json").read_text())
    (folder / "report.json").unlink()
    assert contents(folder) == before
    assert not list(folder.with_name("tmp").iterdir())
    return report


WRITES = """
import glob, os, shutil, sqlite3, subprocess, tempfile, numpy as np, pandas as pd, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
for root in Path(), Path("../elsewhere").resolve():
    with open(root / "log.txt", "a") as file:
        file.write("more")
    assert (root / "log.txt").read_text() == "mine\\nmore"
    os.close(os.open(root / "log.txt", os.O_WRONLY | os.O_TRUNC))
    assert os.path.getsize(root / "log.txt") == 0
    (root / "gone.txt").unlink()
    os.rename(root / "moved.txt", root / "here.txt")
    os.chmod(root / "x.npy", 0o600)
    (root / "old").rename(root / "new")
    shutil.copytree(root / "new", root / "copy")
    shutil.rmtree(root / "new")
    assert [path.read_text() for path in root.rglob("a")] == ["mine\\n"]
    assert sorted(map(os.path.basename, glob.glob(str(root / "*.txt")))) == ["here.txt", "log.txt"]
    with tempfile.NamedTemporaryFile(dir=root), tempfile.TemporaryDirectory(dir=root):
        pass
    np.save(root / "x.npy", np.arange(3))
    assert np.load(root / "x.npy", mmap_mode="r").sum() == 3
    table = pd.DataFrame({"a": [1, 2]})
    table.to_csv(root / "t.csv", index=False), table.to_parquet(root / "t.parquet")
    assert pd.read_csv(root / "t.csv").equals(table) and pd.read_parquet(root / "t.parquet").equals(table)
    save_file({"a": torch.arange(3, dtype=torch.int8), "b": torch.ones(2)}, root / "m.safetensors")
    assert {k: v.tolist() for k, v in load_file(root / "m.safetensors").items()} == {"a": [0, 1, 2], "b": [1, 1]}
    sqlite3.connect(root / "copy" / "runs.db").execute("create table runs (loss)")
    assert sqlite3.connect(root / "copy" / "runs.db").execute("select * from runs").fetchall() == []
"""


@pytest.mark.parametrize("layers", matrix(["overlay", "no_overlay", "no_barrier"], "no_barrier"))
def test_a_script_reads_back_its_writes_and_the_report_lists_them(folder, layers, request, capfd):
    request.getfixturevalue(layers)
    held = plan(folder, WRITES)["held_back"]
    names = "copy/deep/a copy/runs.db here.txt log.txt m.safetensors t.csv t.parquet x.npy"
    roots = folder, folder.with_name("elsewhere")
    assert held["written"] == [str(root / name) for root in roots for name in names.split()]
    assert {str(root / name) for root in roots for name in ("gone.txt", "moved.txt", "old")} <= set(held["deleted"])
    output, errors = capfd.readouterr()
    assert "Writes held back: copy/deep/a" in output
    assert errors.startswith("Warning: this system has no write barrier") == (not landlock.version())


def test_under_an_overlay_a_child_process_writes_too(folder, overlay):
    child = """
subprocess.run("echo child >> here.txt && rm t.csv && mv copy moved", shell=True, check=True)
assert open("here.txt").read() == "mine\\nchild\\n" and not os.path.exists("t.csv") and os.listdir("moved")
"""
    assert str(folder / "t.csv") in plan(folder, WRITES + child)["held_back"]["deleted"]


STOPPED = {
    "a child that ends the script": "subprocess.run('echo x > log.txt', shell=True, check=True)",
    "a child whose failure is ignored": "os.system('rm log.txt')",
    "a child whose output is captured": "subprocess.run(['mv', 'log.txt', 'b'], capture_output=True)",
    "a child in a folder that was held back": "os.mkdir('out'); os.system('echo x > out/a')",
    "native code": "pyarrow.lib.OSFile('log.txt', 'w')",
    "native code whose error is swallowed": "try: pyarrow.lib.OSFile('log.txt', 'w')\nexcept OSError: pass",
}


@needs_landlock
@pytest.mark.parametrize("name", matrix(STOPPED, "a child that ends the script"))
def test_a_stopped_write_is_neither_the_scripts_fault_nor_a_fit(folder, no_overlay, name, capfd):
    report = plan(folder, f"import os, subprocess, pyarrow\n{STOPPED[name]}", status=5)
    assert report["status"] == "incomplete" and report["not_seen"] and report["held_back"]["stopped"]
    output = "".join(capfd.readouterr())
    assert "Stopped by the write barrier" in output and "Fits" not in output and "of its own" not in output


@pytest.mark.slow
def test_a_file_that_is_really_missing_is_the_scripts_own_fault(folder, no_overlay):
    assert plan(folder, "import os\nos.mkdir('out')\nopen('out/last.pt')", status=2)["held_back"]["stopped"] == []


def test_a_large_model_is_saved_without_taking_room_and_caches_take_only_downloads(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := folder.with_name("cache")))
    cache.mkdir()
    (cache / "kept").write_text("mine")
    script = """
import os, torch, safetensors, safetensors.torch
cache, weights = os.environ["XDG_CACHE_HOME"], {"w": torch.randn(7 * 2**14, 2**16)}
safetensors.torch.save_file(weights, "m.safetensors")
assert os.stat("m.safetensors").st_blocks < 1000
assert safetensors.safe_open("m.safetensors", "numpy").get_slice("w").get_shape() == [7 * 2**14, 2**16]
torch.save(weights, f"{cache}/w.tmp"), os.rename(f"{cache}/w.tmp", f"{cache}/w.pt")
assert torch.load(f"{cache}/w.pt")["w"].shape == weights["w"].shape
open(f"{cache}/a.part", "w").close(), os.rename(f"{cache}/a.part", f"{cache}/download"), open(f"{cache}/kept", "w")
"""
    assert plan(folder, script)["memory"]["peak_rss_bytes"] < GiB
    assert {path.name: path.read_text() for path in cache.iterdir()} == {"download": "", "kept": "mine"}


@pytest.mark.slow
def test_trackers_are_off_and_nothing_is_pushed_to_the_hub(folder, monkeypatch):
    pytest.importorskip("transformers")
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return super().parse_request()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(folder.with_name("hf")))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", os.environ["HF_ENDPOINT"])
        script = """
import os, huggingface_hub, tokenizers, torch, transformers as t
assert os.environ["WANDB_MODE"] == "disabled" and "MLFLOW_TRACKING_URI" not in os.environ
assert os.popen("echo $HF_HUB_OFFLINE").read() == "1\\n" and not huggingface_hub.constants.HF_HUB_OFFLINE
tokenizers.Tokenizer(tokenizers.models.BPE()).save("../elsewhere/log.txt")
tokenizers.Tokenizer.from_file("../elsewhere/log.txt")
model = t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=2000))
data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 16
hub = {"push_to_hub": True, "hub_model_id": "a/b"}
options = t.TrainingArguments("../elsewhere/old", save_steps=1, save_total_limit=1, **hub)
trainer = t.Trainer(model, options, train_dataset=data)
trainer.train(), trainer.push_to_hub()
t.AutoModelForCausalLM.from_pretrained("../elsewhere/old").push_to_hub("a/c")
huggingface_hub.upload_file(path_or_fileobj="log.txt", path_in_repo="log.txt", repo_id="a/d")
"""
        uploads = plan(folder, script)["held_back"]["uploads"]
        server.shutdown()
    assert {"upload_folder a/b", "create_commit a/c", "upload_file a/d"} <= set(uploads)
    assert [line for line in requests if not line.startswith((b"GET", b"HEAD"))] == []


def test_a_measured_run_writes_for_real(folder):
    (folder / "script.py").write_text("open('log.txt', 'w').write('real')")
    arguments = "-m", "oomkit", "check", "--budget", "1GiB", "--measure", "script.py"
    subprocess.run([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert Path("log.txt").read_text() == "real"


@pytest.mark.skipif(os.name == "nt", reason="it sends signals")
@pytest.mark.parametrize("number", matrix([signal.SIGINT, signal.SIGTERM], signal.SIGINT))
def test_an_interrupted_plan_leaves_nothing_behind(folder, number):
    (folder / "script.py").write_text("open('log.txt', 'w'); print('ready', flush=True); input()")
    before, scratch = contents(folder), folder.with_name("tmp")
    words = sys.executable, "-m", "oomkit", "check", "--budget", "1GiB", "script.py"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(scratch)}
    with subprocess.Popen(words, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"ready\n" and list(scratch.iterdir())
        running.send_signal(number)
        assert running.wait() == 128 + number
    assert contents(folder) == before and not list(scratch.iterdir())
