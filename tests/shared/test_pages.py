"""A page says what the terminal and the JSON say, and what it is about."""

import html
import math
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CASES, ROOT, matrix, result_of, train
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import oomkit
from cluster_lstm.serve.report import confusion_table
from oomkit.cli import main
from oomkit.memory import trace
from oomkit.support.account import GROWTH, MARGIN, OVERHEAD
from oomkit.support.units import GiB


def text_of(path):
    """What a reader sees of a page."""
    body = re.sub(r"(?s)<(style|script).*?</\1>", "", path.read_text())
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", body)).split())


@pytest.fixture
def drawn(monkeypatch):
    """The figures of the pages that are written."""
    figures = []

    def keep(draw):
        draw(figure := Figure(figsize=(9, 4), layout="constrained"))
        FigureCanvasAgg(figure).draw()
        figures.append(figure)
        return "data:,"

    monkeypatch.setattr("oomkit.report.embedded", keep)
    return figures


@pytest.mark.parametrize("case", matrix(CASES, "recsys_dssm"))
def test_a_report_says_that_its_data_is_generated_names_each_score_and_keeps_legends_off_the_curves(
    tmp_path, capsys, drawn, case
):
    result = train(tmp_path, f"case={case}", "recipe=tuned", "seed=3", "trainer.max_steps=3", draw=True)
    page, terminal = text_of(tmp_path / "report.html"), capsys.readouterr().out
    for shown in (page, terminal, result["headline"]):
        assert "The data is generated" in shown
    assert result["settings"] == {"seed": 3, "trainer.max_steps": 3}
    assert "Changed settings seed=3 trainer.max_steps=3 Device cpu" in page and result["finished"] in page
    assert all(f"{name.replace('_', ' ')} {count:,}" in page for name, count in result["data"].items())
    scores = [name.removeprefix("val_") for name in result["metrics"] if name.startswith("val_")]
    assert scores and all(result["score_names"][name] and result["score_names"][name] in page for name in scores)

    assert len(drawn) >= 3
    for figure in drawn:
        legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
        for box in (legend.get_window_extent() for legend in legends):
            assert not any(box.overlaps(axes.get_tightbbox()) for axes in figure.axes)
            assert box.x0 >= 0 and box.x1 <= figure.bbox.x1


def test_a_report_names_its_files_and_keeps_the_changed_settings_when_it_is_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges = pd.DataFrame(np.random.default_rng(0).integers(40, size=(200, 2)), columns=["source", "target"])
    edges.to_csv("<b>edges.csv", index=False)
    train("run", "case=latent_space", "data.train=<b>edges.csv", "model.dim=3", "trainer.max_steps=1", "logger=csv")
    (tmp_path / "run" / "result.json").unlink()  # as after a kill
    result = train("run", "resume=run", "trainer.max_steps=2")
    assert result["settings"] == {"model.dim": 3, "trainer.max_steps": 2}
    page = text_of(tmp_path / "run" / "report.html")
    assert "Data train: <b>edges.csv" in page and "generated" not in page

    tuned = oomkit.train("init_from=run", "optimizer=sgd", "trainer.max_steps=1", "out=next", {"data.train": edges})
    assert tuned["source"] == {"train": "a DataFrame"}
    assert tuned["settings"].items() >= {"optimizer._target_": "torch.optim.SGD", "model.dim": 3}.items()


def test_an_ocr_run_that_has_learnt_nothing_gets_the_terminals_advice(tmp_path, capsys):
    result = train(tmp_path, "case=ocr_crnn", "trainer.max_steps=2")
    assert result["status"] == "ok" and "plateau" in result["message"] and "resume=" in result["message"]
    assert result["message"] in text_of(tmp_path / "report.html") and result["message"] in capsys.readouterr().out
    assert 'class="verdict doubtful"' in (tmp_path / "report.html").read_text()


def test_a_crash_by_flag_names_its_fix_and_a_command_that_trains_in_the_same_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crash = train("run", "case=latent_space", "bug=all_pairs", "memory.budget=1MiB", "model.dim=3", status=3)
    assert crash["cure"]["file"] == str(ROOT / "latent_space" / "fix.py")
    assert all(part in text_of(tmp_path / "run" / "report.html") for part in crash["cure"].values())
    assert main([*shlex.split(crash["cure"]["command"])[1:], "out=cured"]) == 0
    cured = result_of("cured")
    assert (cured["settings"], cured["size"], cured["cure"]) == (crash["settings"], "smoke", None)


def highest_bar(report):
    return max(report.account()["chart"]["bars"], key=lambda bar: sum(bar["parts"].values()))["parts"]


def test_the_chart_of_a_leak_has_the_growth_that_passes_the_budget(tmp_path, drawn):
    settings = "case=ocr_crnn", "bug=val_keeps_graphs", "data.generated.val=800", "memory.budget=100MiB", "plan=true"
    result = train(tmp_path, *settings, status=3, draw=True)
    (axes,) = drawn[0].axes
    top = max(patch.get_data().values.max() for patch in axes.patches)
    (budget,) = axes.lines
    assert GROWTH in [patch.get_label() for patch in axes.patches]
    assert top / budget.get_ydata()[0] == pytest.approx(result["memory"]["peak_tensor_bytes"] / (100 * 2**20))


def test_the_chart_of_a_card_that_is_just_too_small_has_all_that_is_on_it():
    with trace("2GiB", plan=True, gpu="t4") as memory:
        torch.zeros(int(1.7 * GiB) // 4, device="cuda")
    report = memory.report
    assert report.verdict.startswith("Does not fit") and report.peak_tensor_bytes < report.budget_bytes
    parts = highest_bar(report)
    assert parts[OVERHEAD] and sum(parts.values()) - parts[MARGIN] == report.usage.total > report.budget_bytes


def test_the_shape_of_a_largest_tensor_accounts_for_its_size():
    table, array = torch.ones(64, 1000), np.ones((64, 900), np.float32)
    rows = [table[3], torch.from_numpy(array)[5:6], torch.ones(64, 800)[:, :10].detach()]
    with trace() as memory:
        for row in rows:
            row + 1
    largest = memory.report.largest
    assert [tensor["shape"] for tensor in largest[:2]] == [[64, 1000], [64, 900]]
    assert all(4 * math.prod(tensor["shape"]) == tensor["bytes"] for tensor in largest) and len(largest) >= 3


@pytest.mark.parametrize("classes", [30, 70])
def test_a_confusion_matrix_has_the_names_of_its_classes(classes):
    names = [f"<クラス{number}>" for number in range(classes)]
    truth = np.repeat(np.arange(classes), 3)
    guess = np.where(truth >= classes - 10, 7, truth)  # the last ten are all taken for one
    page = confusion_table([*names, "(other)"], truth, guess)
    rows = re.findall(r'(?s)<th scope="row"><bdi>(.*?)</bdi></th>(.*?)</tr>', page)
    columns = re.findall(r'<th scope="col"><bdi>(.*?)</bdi>', page)
    assert len(rows) == min(classes, 50) and "<クラス" not in page
    cells = {html.unescape(name): re.findall(r"<td[^>]*>(\d*)</td>", row) for name, row in rows}
    assert html.unescape(columns[cells[names[-1]].index("3")]) == names[7]
    assert html.unescape(columns[cells[names[2]].index("3")]) == names[2]
