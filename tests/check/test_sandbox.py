"""A plan changes no file of the user's, with each layer that the system may lack taken away in turn."""

import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from helpers import ROOT, matrix

from oomkit.check import environment
from oomkit.check.child.sandbox import landlock
from oomkit.cli import main
from oomkit.support.units import GiB

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="this system has no Landlock")
forked = pytest.mark.usefixtures("plans_in_forks")  # the other tests start a new process, as the command does
WORK = "__import__('torch').ones(1)"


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
    cover = "from oomkit.check.child.sandbox.overlay import *; assert cover([os.getcwd()], Path('../trial').resolve())"
    if subprocess.run([sys.executable, "-c", cover], env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode:
        pytest.skip("this system allows no overlay")


@pytest.fixture
def no_overlay(monkeypatch):
    monkeypatch.setattr(environment, "overlays", lambda *_: [])


@pytest.fixture
def no_barrier(monkeypatch, no_overlay):
    monkeypatch.setattr(landlock, "version", lambda: 0)


def contents(folder):
    roots = folder, folder.with_name("elsewhere")
    paths = [path for root in roots for path in root.rglob("*")]
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode, path.stat().st_mtime) for path in paths}


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def plan(folder, script, status=0):
    """The report, once it is known that nothing has changed and nothing is left behind."""
    (folder / "script.py").write_text(f"{script}\n{WORK}")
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
@forked
def test_a_stopped_write_is_neither_the_scripts_fault_nor_a_fit(folder, no_overlay, name, capfd):
    report = plan(folder, f"import os, subprocess, pyarrow\n{STOPPED[name]}", status=5)
    assert report["status"] == "incomplete" and report["not_seen"] and report["held_back"]["stopped"]
    output = "".join(capfd.readouterr())
    assert "Stopped by the write barrier" in output and "Fits" not in output and "of its own" not in output


@pytest.mark.slow
def test_a_file_that_is_really_missing_is_the_scripts_own_fault(folder, no_overlay):
    assert plan(folder, "import os\nos.mkdir('out')\nopen('out/last.pt')", status=2)["held_back"]["stopped"] == []


def test_a_large_model_is_saved_without_taking_room(folder, monkeypatch):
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
"""
    assert plan(folder, script)["memory"]["peak_rss_bytes"] < GiB
    assert [path.name for path in files_in(cache)] == ["kept"]


FEATURES = """
import os, shutil, subprocess, sys, numpy as np, torch
from pathlib import Path
torch.manual_seed(0)
features = (torch.randn(512, 512) @ torch.randn(512, 512)).numpy()  # which a plan does not compute
found = []
for folder in Path(os.environ["XDG_CACHE_HOME"], "mine"), Path(torch.hub.get_dir()), Path(os.environ["SHARED"], "mine"):
    if not (folder / "features.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "part.npy", features)
        shutil.move(folder / "part.npy", folder / "features.npy")
    found.append(np.load(folder / "features.npy").std())
if not (by_child := Path(os.environ["SHARED"], "new", "by child")).exists():
    subprocess.run(f"mkdir a && echo {features.std()} > 'a/by child' && mv a new", shell=True, cwd=os.environ["SHARED"])
weights = torch.hub.load_state_dict_from_url(sys.argv[1], progress=False)
torch.save(torch.tensor(found), "own.pt")
found += torch.hub.load_state_dict_from_url(Path("own.pt").resolve().as_uri(), progress=False).tolist()
print(found, by_child.read_text(), weights)
"""


@needs_landlock
@pytest.mark.parametrize("layers", matrix(["overlay", "no_overlay"], "no_overlay"))
@forked
def test_after_a_plan_the_real_run_ends_as_it_does_without_one_and_only_a_download_stays(
    folder, layers, request, monkeypatch
):
    request.getfixturevalue(layers)
    torch.save({"weight": torch.arange(3)}, remote := folder.with_name("weights.pt"))
    (folder / "script.py").write_text(FEATURES)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=remote.parent))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.shutdown)
    words, outputs = ("script.py", f"http://127.0.0.1:{server.server_port}/{remote.name}"), []
    monkeypatch.delenv("TORCH_HOME", raising=False)
    for with_plan in (False, True):
        with TemporaryDirectory(dir="/dev/shm") as shared:
            monkeypatch.setenv("XDG_CACHE_HOME", str(cache := folder.with_name(f"cache {with_plan}")))
            monkeypatch.setenv("SHARED", shared)
            if with_plan:
                assert main(["check", "--budget", "1GiB", *words]) == 0
                assert [path.read_bytes() for path in files_in(cache)] == [remote.read_bytes()]
                assert not list(Path(shared).iterdir())
            done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
            outputs.append(done.stdout[done.stdout.index("[") :])
    assert outputs[0] == outputs[1]


@forked
def test_trackers_are_switched_off(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    script = """
import os
assert os.environ["WANDB_MODE"] == "disabled" and "MLFLOW_TRACKING_URI" not in os.environ
assert (os.environ["COMET_START_ONLINE"], os.environ["COMET_AUTO_LOG_DISABLE"]) == ("0", "1")
"""
    plan(folder, script)


HARM = """
import multiprocessing, os, shutil, subprocess, sqlite3
from pathlib import Path
multiprocessing.Lock(), __import__('torch').ones(2).share_memory_()
for root in map(Path, (os.environ["XDG_CACHE_HOME"], os.environ["SHARED"])):
    (root / "gone").unlink()
    with open(root / "appended", "a") as file:
        file.write("more")
    (root / "moved").rename(root / "new name")
    (root / "part").write_text("new"), (root / "part").replace(root / "replaced")
    (root / "empty").write_text("new")
    shutil.rmtree(root / "tree")
    (root / "models").mkdir(), (root / "models" / "part").write_text("download")
    (root / "models" / "part").rename(root / "models" / "whole")
    assert (root / "models" / "whole").read_text() == "download" and not (root / "gone").exists()
"""


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="this system has no /dev/shm")
@pytest.mark.parametrize("layers", matrix(["overlay", "no_overlay", "no_barrier"], "overlay"))
@forked
def test_what_a_cache_and_shared_memory_hold_stays_as_it_was(folder, layers, request, monkeypatch):
    request.getfixturevalue(layers)
    with TemporaryDirectory(dir="/dev/shm") as shared:
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache := folder.with_name("cache")))
        monkeypatch.setenv("SHARED", shared)
        names = "gone", "appended", "moved", "replaced", "tree/leaf", "by child"
        files = {root / name: "mine" for root in (cache, Path(shared)) for name in names}
        files |= {root / "empty": "" for root in (cache, Path(shared))}
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        command = 'echo x >> "by child"; rm "by child"; mv tree b; echo new > own'
        child = f"    subprocess.run({command!r}, shell=True, cwd=root)"
        report = plan(folder, HARM + child * bool(landlock.version()), status=5 if landlock.version() else 0)
        assert {path: path.read_text() for path in files} == files
        assert [*files_in(cache), *files_in(shared)] == sorted(
            files, key=lambda path: (cache not in path.parents, path)
        )
        assert {str(cache / "gone"), f"{shared}/gone"} <= set(report["held_back"]["deleted"])


@forked
def test_without_a_barrier_a_child_process_needs_the_flag(folder, no_barrier, capfd):
    script = "import subprocess\nsubprocess.run('echo child > log.txt', shell=True)"
    report = plan(folder, script, status=5)
    assert "echo child > log.txt" in report["held_back"]["processes"][0]
    assert "--allow-side-effects" in capfd.readouterr().err
    assert main(["check", "--budget", "1GiB", "--allow-side-effects", "script.py"]) == 0
    assert (folder / "log.txt").read_text() == "child\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "os.system('rm log.txt')",
        "os.execv('/bin/rm', ['rm', 'log.txt'])",
        "multiprocessing.get_context('spawn').Process(target=os.remove, args=['log.txt']).start()",
    ],
)
def test_without_a_barrier_no_way_of_starting_a_program_works(folder, no_barrier, start):
    assert plan(folder, f"import multiprocessing, os\n{start}", status=5)["held_back"]["processes"]


def test_a_measured_run_writes_for_real(folder):
    (folder / "script.py").write_text(f"open('log.txt', 'w').write('real'); {WORK}")
    arguments = "-m", "oomkit", "check", "--budget", "1GiB", "--measure", "script.py"
    subprocess.run([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert Path("log.txt").read_text() == "real"


@pytest.mark.skipif(os.name == "nt", reason="it sends signals")
@pytest.mark.parametrize("number", matrix([signal.SIGINT, signal.SIGTERM], signal.SIGINT))
def test_an_interrupted_plan_reports_what_it_has_seen_and_leaves_nothing_behind(folder, number):
    (folder / "script.py").write_text(f"{WORK}; open('log.txt', 'w'); print('ready', flush=True); input()")
    before, scratch = contents(folder), folder.with_name("tmp")
    words = sys.executable, "-m", "oomkit", "check", "--budget", "1GiB", "--show-output", "script.py"
    variables = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(scratch)}
    with subprocess.Popen(words, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"ready\n" and list(scratch.iterdir())
        running.send_signal(number)
        assert running.wait() == 128 + number
        assert running.stdout.read().startswith(b"Incomplete: what was seen needs 4 B")
    assert contents(folder) == before and not list(scratch.iterdir())
