"""The page of `oomkit check` says what was checked, and gives the terminal's answer."""

import html
import json
import re

import pytest

from oomkit.cli import main

SCRIPT = """import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(int(sys.argv[1]), 1024, device="cuda")).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def check(tmp_path, plans_in_process):
    def check(source, *words):
        (tmp_path / "script.py").write_text(source)
        status = main(["check", "--budget", "1GiB", "--html", "page.html", "--json", "report.json", *words])
        page = (tmp_path / "page.html").read_text()
        tone, lead = re.search(r'(?s)<div class="verdict ?(\w*)">(.*?)</div>', page).groups()
        return status, json.loads((tmp_path / "report.json").read_text()), page, tone, html.unescape(lead)

    return check


@pytest.mark.parametrize("before", ["", "torch.nn.Linear(3, 3).cuda()", "torch.ones(5).cuda().sum()"])
def test_a_script_that_crashes_before_its_first_step_gets_its_failure_and_no_verdict(check, before):
    status, _, page, tone, lead = check(f"import torch\n{before}\nraise ValueError('no <b>data')", "script.py")
    assert (status, tone) == (2, "bad") and "ValueError: no <b>data" in lead
    assert "Fits" not in page and "Traceback" in page and "<b>data" not in page


def test_the_page_of_a_search_has_its_answer_its_value_and_its_changes(check, capsys):
    words = "--with", "single_tensor_step", "--largest", "1..100000", "script.py", "{}"
    _, report, page, _, lead = check(SCRIPT, *words)
    largest = report["largest"]
    assert report["answer"] in lead and report["answer"] in " ".join(capsys.readouterr().out.split())
    assert f"that fits is {largest}," in lead and "--with single_tensor_step" in lead
    assert report["checked"]["arguments"] == [str(largest)] and f"<h1>oomkit check script.py {largest}</h1>" in page


def test_a_search_that_finds_nothing_is_not_green(check):
    status, _, _, tone, lead = check(SCRIPT, "--largest", "90000..100000", "script.py", "{}")
    assert (status, tone) == (3, "bad") and "No value of {} fits" in lead
