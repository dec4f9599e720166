"""The documented commands run as written, cut down to smoke size."""

import json
import re
import shlex

import numpy as np
import pytest
from helpers import CASES, ROOT, command, kinds, matrix, result_of, train

from benchmarks import keys
from benchmarks.results import stored
from benchmarks.tables import filled
from ocr_crnn.io.generate import draw_text
from oomkit.cli import main

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
LESSONS = [ROOT / case / "README.md" for case in CASES]
BENCHMARKS = sorted(path.stem.removeprefix("time_") for path in (ROOT / "benchmarks").glob("time_*.py"))
FLAGS = [(case, flag) for case in CASES for flag in CASES[case]["bugs"]]


def write_users_files(folder):
    rng = np.random.default_rng(0)
    (folder / "examples").symlink_to(ROOT / "examples")
    files = {
        "clicks.csv": [f"u{n % 20},i{n * n % 31}" for n in range(200)],
        "tags.csv": ["i1,red", "i4,blue"],
        "users.csv": ["u1"],
        "items.csv": ["i1"],
        "orders.csv": [f"u{n % 20},i{n * n % 31},2024-{1 + n // 20:02}-01" for n in range(200)],
        "new_clicks.csv": ["newcomer,i1"],
        "next_week.csv": [f"u{n % 25},i{n * 7 % 35}" for n in range(100)],
        "new_edges.txt": [f"{a} {b}" for a, b in rng.integers(35, size=(40, 2))],
        "more_pairs.tsv": [f"a hen {n}\ta dog {n % 3}\t{n % 5}" for n in range(40)],
        "questions.txt": ["a cat"],
        "faq.csv": ["question,answer", *(f"where is cat {n},in room {n % 4}" for n in range(40))],
        "articles.csv": ["id,text", "1,the cat", "2,a dog"],
        "edges.txt": [f"{a} {b}" for a, b in rng.integers(30, size=(90, 2))],
        "pairs.txt": ["1 2"],
        "pairs.tsv": [f"a cat {n}\ta dog {n % 3}\t{n % 5}" for n in range(40)],
        "new_pairs.tsv": ["a cat\tthe cat"],
        "corrected.csv": ["image,text,confidence", "13.png,13,0.5", "31.png,31,0.5"],
        "words.vec": ["2 2", "cat 1 0", "dog 0 1"],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines))
    for name, texts in (("scans", ["12", "21", "11"]), ("more_scans", ["13", "31"])):
        (folder / name).mkdir()
        for text in texts:
            draw_text(text, None, 0).save(folder / name / f"{text}.png")
    for name in ("sequences.npz", "more_sequences.npz"):
        np.savez(folder / name, x=rng.random((20, 5, 2)), y=np.arange(20) % 2)


def is_the_crash(words):
    """Whether the command plans an original at its full size, which needs no cutting down."""
    return {"bug=original", "size=source", "plan=true"} <= set(words)


def run(words):
    """The exit status."""
    if words[1].endswith("run_model.py"):
        return command(*words[1:], cwd=None).returncode
    name, *arguments = [words[1].removesuffix(".py"), *words[2:]]
    if name == "train" and not {"size=source", "plan=true"} <= set(words):
        arguments += ["trainer.max_steps=2"] + ["size=smoke"] * (not any("data.train" in word for word in words))
    if name == "check" or any(word.startswith(("trainer.devices", "--config-dir")) for word in words):
        return command("-m", "oomkit", name, *arguments, cwd=None).returncode
    return main([name, *arguments])


@pytest.mark.parametrize("page", matrix(PAGES, "latent_space.md"))
def test_the_commands_and_code_of_a_page_work(tmp_path, monkeypatch, page):
    write_users_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    text = PAGES[page].read_text()
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, {})
            continue
        for words in (shlex.split(line, comments=True) for line in block.splitlines()):
            if words[0] in ("python", "oomkit"):
                cured = "fixed" in words[-1] or {"--with", "--largest"} & set(words)
                overflows = is_the_crash(words) or (words[1] == "check" and not cured)
                assert run(words) == (3 if overflows else 0), words


@pytest.mark.parametrize(("case", "flag"), matrix(FLAGS, ("latent_space", "unstable_loss")))
def test_each_flag_has_a_command_on_its_page_that_shows_what_the_page_says(tmp_path, case, flag):
    (row,) = (line for line in PAGES[f"{case}.md"].read_text().splitlines() if line.startswith(f"| `{flag}` |"))
    *_, typed, promised = row.strip("| ").split(" | ")
    arguments = [*shlex.split(typed.strip("`"))[2:], f"out={tmp_path / 'run'}"]
    if "-m" in arguments:  # the flag beside its absence
        assert main(["train", *arguments, "size=smoke"]) == 0
        without, *_, flagged = (result_of(job) for job in sorted((tmp_path / "run").glob("[0-9]")))
        losses = [[run["metrics"].get(name) for name in ("train_loss", "val_loss")] for run in (without, flagged)]
        assert (without["bug"], flagged["bug"]) == ([], [flag]) and losses[0] != losses[1]
        return
    status = main(["train", *arguments])
    kind = re.search(r"finding `(\w+)`", promised)
    assert kind[1] in kinds(result_of(tmp_path / "run")) if kind else status == 4


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_to_their_headings():
    for page in (*PAGES.values(), *LESSONS, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"):
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page.name, name, anchor)


@pytest.mark.parametrize("lesson", LESSONS, ids=CASES)
def test_a_case_s_readme_names_what_its_code_has_and_settings_that_work(lesson, tmp_path):
    text = lesson.read_text()
    source = "".join(path.read_text() for path in lesson.parent.rglob("*.py"))
    for name in set(re.findall(r"`([A-Z]\w+|\w*_\w+)(?:\.(\w+))?`", text)):
        assert all(re.search(rf"(class|def) {part}\b", source) for part in filter(None, name)), name
    for setting in re.findall(r"`(\S+\._target_=\S+)`", text):
        train(tmp_path, f"case={lesson.parent.name}", setting, "trainer.max_steps=2")


@pytest.mark.parametrize("page", ["README.md", "results.md", "cards.md"])
def test_the_tables_are_those_of_the_stored_results(page):
    text = PAGES[page].read_text()
    assert "<!-- /" in text
    assert filled(text, stored()) == text, "run benchmarks/tables.py"


@pytest.mark.parametrize("case", matrix(CASES, "latent_space"))
def test_a_benchmark_s_rows_agree_and_it_ends_with_the_whole_ladder(case):
    done = command("benchmarks/run.py", case, "--small")
    assert done.returncode == 0, done.stderr
    speedups = json.loads(done.stdout.splitlines()[-1])["speedup"]
    assert "original" in speedups and len(speedups) > 1 and all(ratio > 0 for ratio in speedups.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name not in CASES])
def test_each_further_benchmark_runs(name):
    done = command("benchmarks/run.py", name, "--small")
    assert done.returncode == 0, done.stderr
    assert all(ratio > 0 for ratio in json.loads(done.stdout.splitlines()[-1])["speedup"].values())


def test_the_table_of_keys_is_that_of_the_configs():
    assert PAGES["keys.md"].read_text() == keys.page(), "run benchmarks/tables.py"
    assert "|  |" not in keys.page(), "each key needs a comment"
