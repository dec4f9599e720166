"""Running the commands from a test, and the matrices that cover every case."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from pytorch_lightning import Callback

import oomkit
from benchmarks.results import record
from ocr_crnn.io.generate import draw_text
from oomkit.cli import main
from oomkit.config.catalog import case_files
from oomkit.runs.folder import RunFolder
from oomkit.support.resources import read_yaml
from oomkit.training import fit

ROOT = Path(__file__).parent.parent
REAL_DATA = Path(os.environ.get("OOMKIT_TEST_DATA", ROOT.parent / "shared" / "data"))
CASES = {name: read_yaml(path) for name, path in case_files(None).items()}
RECIPES = [(case, recipe) for case in CASES for recipe in ("reference", "tuned")]  # those that need no download
EXPERIMENT = """# @package _global_
defaults:
  - override /case: latent_space
  - override /recipe: tuned
  - override /size: smoke
model: {dim: 3}
out: runs/${case}-${model.dim}
"""

needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="set OOMKIT_TEST_DATA to the real data's folder")


def matrix(rows, *quick):
    """Parameters, as values or tuples of them, of which `make test` runs only the `quick` ones."""
    return [
        pytest.param(*(row if isinstance(row, tuple) else [row]), marks=() if row in quick else pytest.mark.slow)
        for row in rows
    ]


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def figure(section, row, column, value):
    """Show a figure of the docs, and store it if `make figures` asks for that."""
    print(f"FIGURE {section}, {row}, {column}: {value:.4f}")
    if os.environ.get("OOMKIT_RECORD"):
        record(section, row, {column: round(float(value), 4)})


def train(out, *settings, status=0, draw=False):
    """Run `oomkit train` in this process, at smoke size unless told otherwise, and return result.json.

    The report's pictures take a quarter of a short run, so they are left out unless `draw` asks for them.
    """
    size = (
        [] if any(setting.startswith(("size=", "data.train=", "resume=")) for setting in settings) else ["size=smoke"]
    )
    with nullcontext() if draw else mock.patch("oomkit.report.embedded", return_value=""):
        assert main(["train", f"out={out}", *size, *settings]) == status
    return result_of(out) if status != 2 else None


def result_of(out):
    return json.loads((Path(out) / "result.json").read_text())


def predict(run, output, *settings):
    """Run `oomkit predict` into a JSON Lines file, and return its rows."""
    assert main(["predict", f"run={run}", f"output={output}", *settings]) == 0
    return [json.loads(line) for line in Path(output).read_text().split("\n")[:-1]]


def stored_run(name, folder):
    """Unpack a run of format 1 into the folder, and return its path. That is far quicker than training one."""
    (source,) = (ROOT / "tests" / "formats" / "1").glob(f"{name}*")
    (shutil.copytree if source.is_dir() else shutil.unpack_archive)(source, folder / "run")
    return folder / "run"


def assert_predicts_as_stored(folder, run, device="cpu"):
    """Unpack a run of tests/formats, hold it to its expected.json, and return that."""
    (shutil.copytree if folder.is_dir() else shutil.unpack_archive)(folder, run)
    stored = json.loads((run / "expected.json").read_text())
    with chdir(run):
        rows = oomkit.load(run).to(device).predict(stored["input"]).to_pylist()
    for row, expected in zip(rows, stored["output"], strict=True):
        assert row == {name: pytest.approx(v, rel=1e-3) if isinstance(v, float) else v for name, v in expected.items()}
    return stored


def command(*arguments, **options):
    """Run Python in a process of its own."""
    options = {"cwd": ROOT, "timeout": 600, "env": os.environ | {"PYTHONPATH": str(ROOT)}} | options
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def run_fix_alone(case, script, folder):
    """Run a script that imports `fix` from a copy of the case's file, while none of our packages can be imported."""
    copy = shutil.copy(ROOT / case / "fix.py", folder)
    ours = [name for name in sys.modules if name.partition(".")[0] in ("oomkit", *CASES)]
    with pytest.MonkeyPatch.context() as patch:
        for name in (*ours, *CASES):
            patch.setitem(sys.modules, name, None)
        fix = ModuleType("fix")
        patch.setitem(sys.modules, "fix", fix)
        exec(compile(Path(copy).read_text(), copy, "exec"), vars(fix))
        exec(script, {"torch": torch})


def weights(out, checkpoint=None):
    path = Path(out, "checkpoints", checkpoint) if checkpoint else RunFolder(out).weights()
    return torch.load(path, map_location="cpu", weights_only=True)["state_dict"]


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


damages = st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 2, 9, 10**6]), st.binary(max_size=6) | st.just(b"9" * 12))


def damaged(content, damage):
    """The bytes with a stretch, or all the rest, replaced by junk."""
    share, cut, junk = damage
    at = int(share * len(content))
    return content[:at] + junk + content[at + cut :]


def write_workbook(path, sheets):
    """The least of ECMA-376 that makes an .xlsx, from a list of rows for each sheet's name."""

    def cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    with zipfile.ZipFile(path, "w") as book:
        names = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="r"><sheets>{names}</sheets></workbook>')
        kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
        links = "".join(f'<Relationship Id="{n}" Type="{kind}/worksheet" Target="worksheets/{n}.xml"/>' for n in sheets)
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = f'<Relationship Id="book" Type="{kind}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        for name, rows in sheets.items():
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>")


def inject(monkeypatch, callback):
    """Add a callback to the runs of this process."""
    make_trainer = fit.make_trainer
    monkeypatch.setattr(
        fit, "make_trainer", lambda options, more, **fixed: make_trainer(options, [callback, *more], **fixed)
    )


class SignalAt(Callback):
    """Sends the signal during the given batch of the run, counted over all epochs and stages."""

    def __init__(self, batch, number):
        self.left, self.number = batch, number

    def on_train_batch_start(self, *_):
        self.left -= 1
        if self.left == 0:
            os.kill(os.getpid(), self.number)


class SpoilLoss(Callback):
    """Makes a weight NaN ahead of the given step, and with it that step's loss."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, task, *_):
        if trainer.global_step + 1 == self.step:
            next(task.parameters()).detach().fill_(torch.nan)


def write_lines(folder, texts):
    folder.mkdir()
    for number, text in enumerate(texts):
        draw_text(text, None, number).save(folder / f"{number}.bin.png")
        (folder / f"{number}.gt.txt").write_text(text)
    return folder
