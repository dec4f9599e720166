"""A loaded model in a server: beside threads and forks, over replaced files, and given its own output back."""

import csv
import json
import os
import pickle
import runpy
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import CASES, command, matrix, stored_run, train
from PIL import Image

import oomkit
from benchmarks import tiny_encoder
from oomkit.cli import main
from oomkit.serving.requests import fork_safe_lock
from oomkit.support.messages import InputError
from siamese_lstm.io import corpus

USERS = ["@bob", "=sum", "-3", "+49", *(f"u{number}" for number in range(26))]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A recommender whose items are numbers, and some of whose users a spreadsheet would take for formulas."""
    folder = tmp_path_factory.mktemp("shop")
    rng = np.random.default_rng(0)
    clicks = [(user, 1000 + item) for user in USERS for item in rng.permutation(40)[:8]]
    pd.DataFrame(clicks, columns=["user", "item"]).to_parquet(folder / "log.parquet")
    settings = f"data.train={folder / 'log.parquet'}", "recipe=tuned", "model.width=8", "trainer.max_steps=2"
    train(folder / "run", *settings)
    assert main(["export", f"run={folder / 'run'}", f"output={folder / 'export'}"]) == 0
    return folder


def best_items(model, **options):
    return model.predict(["u3"], k=6, **options)["item"].to_pylist()


def as_frames(items):
    """The items in the forms in which pandas hands them on."""
    floats = [float(item) for item in items]
    one, two = map(int, items)
    return {
        "floats": floats,
        "series": pd.Series([*floats, None]),
        "series with an index": pd.Series(items, index=[7, 5]),
        "second column": pd.DataFrame({"why": ["sold out", "recalled"], "item": floats}),
        "column of another name": pd.DataFrame({"why": ["sold out", "recalled"], "blocked": floats}),
        "index": pd.DataFrame({"item": items, "stock": [1000, 1001]}).set_index("item"),
        "evenly spaced index": pd.Series([1000, 1001], pd.RangeIndex(one, 2 * two - one, two - one, name="sku")),
        "id beside a count": pd.DataFrame({"id": items, "sold": [1000, 1001]}),
        "tensor": torch.tensor([one, two]),
        "records": [{"why": "sold out", "item": item} for item in items],
        "arrow": pa.table({"why": ["sold out", "recalled"], "item_id": items}),
    }


def test_exclude_takes_ids_in_any_form_and_so_does_the_export(shop):
    model = oomkit.load(shop / "run")
    exported = runpy.run_path(str(shop / "export" / "run_model.py"))["Recommender"]()
    first, second, *rest = best_items(model)
    for form, given in as_frames([first, second]).items():
        assert best_items(model, exclude=given)[:4] == rest, form
        assert [row["item"] for row in exported("u3", k=4, exclude=given)] == rest, form


@pytest.mark.parametrize(
    "layout",
    [
        "{0}.0\n{1}.0\n",
        "item\n{0}.0\n\n{1}.0\n",
        "why,item\nsold out,{0}\nrecalled,{1}\n",
        "why;blocked\nsold out;{0}\nrecalled;{1}\n",
        "sold out\t{0}\nrecalled\t{1}\n",
        ",0\n0,{0}\n1,{1}\n",
        ",item\n17,{0}\n4,{1}\n",
        ",blocked\n1003,{0}.0\n1004,{1}.0\n",  # an index whose numbers are items too
    ],
)
def test_exclude_takes_a_file_as_it_was_saved(shop, tmp_path, layout):
    model = oomkit.load(shop / "run")
    first, second, *rest = best_items(model)
    (tmp_path / "banned.csv").write_text(layout.format(first, second))
    assert best_items(model, exclude=tmp_path / "banned.csv")[:4] == rest


@pytest.mark.parametrize("name", [None, "user", "customer"])
def test_a_series_that_was_saved_with_its_index_is_a_list_of_users(shop, tmp_path, name):
    pd.Series(["u3", "u1"], name=name).to_csv(tmp_path / "users.csv")
    assert oomkit.load(shop / "run").predict(tmp_path / "users.csv", k=1)["user"].to_pylist() == ["u3", "u1"]


def test_exclude_takes_a_parquet_file_whose_ids_pandas_stored_as_a_range(shop, tmp_path):
    pd.DataFrame({"stock": [0] * 39}, pd.RangeIndex(1000, 1039, name="item")).to_parquet(tmp_path / "banned.parquet")
    assert set(best_items(oomkit.load(shop / "run"), exclude=tmp_path / "banned.parquet")) <= {"1039"}


@pytest.mark.parametrize("user", ["+49", "@newcomer"])
def test_a_history_and_an_input_may_spell_one_user_with_and_without_the_guard(shop, user):
    model = oomkit.load(shop / "run")
    expected = model.predict([user], history=[(user, 1001), (user, 1002)])
    assert model.predict([user], history=[(f"'{user}", 1001), (user, 1002)]) == expected
    assert model.predict([f"'{user}"], history=[(f"'{user}", 1001), (f"'{user}", 1002)]) == expected


def test_a_model_that_has_answered_can_be_sent_to_another_process(shop):
    model = oomkit.load(shop / "run")
    expected = model.predict(["u3"])
    sent = ForkingPickler.dumps(model)  # which moves the weights into shared memory
    assert b"ItemIndex" not in bytes(sent)
    assert pickle.loads(sent).predict(["u3"]) == model.predict(["u3"]) == expected


def test_an_exclude_that_excludes_nothing_says_so_and_an_ambiguous_one_is_refused(shop, notes):
    model = oomkit.load(shop / "run")
    assert best_items(model, exclude=["sku-1", "sku-2"]) == best_items(model)
    assert any("sku-1" in note for note in notes)
    with pytest.raises(InputError, match="all hold ids of items"):
        best_items(model, exclude=pd.DataFrame({"old": [1001], "new": [1002]}))
    with pytest.raises(InputError, match="all hold ids of items"):
        best_items(model, exclude=pd.DataFrame({"id": [1001], "location": [1002]}))


def test_a_csv_output_can_be_given_back_as_the_input(shop, tmp_path, notes):
    def listed(output, *settings):
        assert main(["predict", f"run={shop / 'run'}", f"output={output}", "k=1", *settings]) == 0
        with output.open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    first = listed(tmp_path / "first.csv")
    assert {"'@bob", "'=sum", "'+49"} <= {row["user"] for row in first}
    again = listed(tmp_path / "again.csv", f"input={tmp_path / 'first.csv'}")
    assert [(row["user"], row["item"]) for row in again] == [(row["user"], row["item"]) for row in first]
    assert not any("unknown" in note for note in notes)


def test_so_can_one_of_texts(tmp_path):
    run = stored_run("siamese_lstm-tuned", tmp_path)
    pd.DataFrame({"text_a": ["@w1 w2", "-w3"], "text_b": ["=w1", "w4"]}).to_parquet(tmp_path / "pairs.parquet")
    for source, output in (("pairs.parquet", "first.csv"), ("first.csv", "again.csv")):
        assert main(["predict", f"run={run}", f"input={tmp_path / source}", f"output={tmp_path / output}"]) == 0
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "first.csv").read_text()
    (tmp_path / "own.csv").write_text("text_a,text_b\n'@w1' said,w2\n")
    assert oomkit.load(run).predict(tmp_path / "own.csv")["text_a"].to_pylist() == ["'@w1' said"]


def request_for(run):
    request = json.loads((run / "expected.json").read_text())["input"]
    return [run / "line.png"] if request == ["line.png"] else request


def spoil_weights(run):
    """Write other weights into the run's own files, as `cp -r` of a newer run does."""
    for path in list((run / "checkpoints").iterdir()):
        content = torch.load(path, weights_only=True)
        for tensor in content["state_dict"].values():
            if tensor.is_floating_point():
                tensor.mul_(0.5).add_(0.1)
        torch.save(content, path.with_suffix(".new"))
        shutil.copyfile(path.with_suffix(".new"), path)


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_model_keeps_its_answers_when_its_folder_is_written_over(tmp_path, case):
    run = stored_run(f"{case}-tuned", tmp_path)
    request = request_for(run)
    expected = oomkit.load(run).predict(request)
    model = oomkit.load(run)
    spoil_weights(run)
    assert oomkit.load(run).predict(request) != expected
    for path in [*(run / "checkpoints").iterdir(), *(run / "assets").glob("*.np*")]:
        os.truncate(path, 0)  # a mapped file would now kill the process
    assert model.predict(request) == expected


def train_on_vectors(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "words.vec").write_text(f"2 2\n{rows}\n")
    (folder / "pairs.tsv").write_text("".join(f"w1 a{n}\tw2 b{n}\t{n % 2}\n" for n in range(30)))
    small = "case=siamese_lstm", "model.hidden=4", "task.subword_buckets=16", "trainer.max_steps=1"
    train(folder / "run", *small, f"data.train={folder / 'pairs.tsv'}", f"data.vectors={folder / 'words.vec'}")
    return folder / "run"


def test_a_run_that_is_copied_over_another_changes_no_word_vectors_that_the_cache_shares(tmp_path):
    live = train_on_vectors(tmp_path / "live", "w1 1 0\nw2 0 1")
    newer = train_on_vectors(tmp_path / "newer", "w1 1 1\nw2 3 1")
    sibling = shutil.copytree(live, tmp_path / "sibling", copy_function=os.link)
    (table,) = sibling.rglob("vectors.f32")
    content = table.read_bytes()
    model = oomkit.load(live)
    expected = model.predict([("w1", "w2")])

    shutil.copytree(newer, live, dirs_exist_ok=True)
    assert table.read_bytes() == content
    assert model.predict([("w1", "w2")]) == expected
    assert oomkit.load(live).predict([("w1", "w2")]) == oomkit.load(newer).predict([("w1", "w2")]) != expected

    shutil.rmtree(live)
    shutil.copytree(newer, live)
    with pytest.raises(InputError, match="Load the model again"):
        model.predict([("w1", "w2")])


def test_a_model_that_reads_word_vectors_from_the_disk_notices_when_they_change(tmp_path):
    run = train_on_vectors(tmp_path, "w1 1 0\nw2 0 1")
    model = oomkit.load(run)
    expected = model.predict([("w1", "w2")])
    (table,) = run.rglob("vectors.f32")
    content = table.read_bytes()

    table.unlink()  # it may be a link to the cache's
    table.write_bytes(content)
    assert model.predict([("w1", "w2")]) == expected
    table.write_bytes(content[::-1])
    with pytest.raises(InputError, match="Load the model again"):
        model.predict([("w1", "w2")])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_fork_waits_for_a_lock_that_another_thread_holds():
    lock = fork_safe_lock()
    is_held = threading.Event()

    def hold():
        with lock:
            is_held.set()
            time.sleep(0.1)

    threading.Thread(target=hold).start()
    is_held.wait()
    child = os.fork()
    if not child:
        os._exit(0 if lock.acquire(blocking=False) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_threads_share_a_pretrained_encoder(tmp_path):
    encoder = tiny_encoder.build(tmp_path / "encoder")
    train(tmp_path / "run", "case=siamese_lstm", "recipe=pretrained", f"model.encoder={encoder}", "trainer.max_steps=1")
    model = oomkit.load(tmp_path / "run")
    requests = [[f"w{number} " * (1 + number * 7 % 90), "w1"][: 1 + number % 2] for number in range(160)]

    def vectors(texts):
        return model.predict(texts, export="vectors")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(vectors, requests)) == list(map(vectors, requests))


FORKING = """
import multiprocessing, pickle, sys
import torch
import oomkit

torch.set_num_threads(2)
model = oomkit.load(sys.argv[1])
requests = pickle.loads(bytes.fromhex(sys.argv[2]))

def answer(request):
    return model.predict(request).to_pylist()

def rounded(rows):
    return [{key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()} for row in rows]

expected = list(map(answer, requests))
with multiprocessing.get_context("fork").Pool(2) as pool:
    found = pool.map_async(answer, requests).get(timeout=120)
assert list(map(rounded, found)) == list(map(rounded, expected))
assert "pytorch_lightning" not in sys.modules
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("case", matrix(CASES, "recsys_dssm"))
def test_a_model_that_has_answered_can_be_forked_and_never_loads_lightning(tmp_path, case):
    run = stored_run(f"{case}-tuned", tmp_path)
    requests = [request_for(run)] * 2
    if case == "recsys_dssm":
        requests.append([f"u{number}" for number in range(9)])  # a block takes other loops than one user does
    environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"}
    done = command("-c", FORKING, run, pickle.dumps(requests).hex(), env=environment)
    assert done.returncode == 0, done.stderr


def test_the_lines_that_are_cut_from_a_page_do_not_outlast_the_request(tmp_path, monkeypatch):
    model = oomkit.load(stored_run("ocr_crnn-tuned", tmp_path))
    Image.fromarray(np.eye(50, 100, dtype=np.uint8) * 255).save(tmp_path / "scan.png")
    (tmp_path / "scan.xml").write_text(
        '<alto><fileName>scan.png</fileName><Page WIDTH="100">'
        '<TextLine ID="a" HPOS="10" VPOS="10" WIDTH="60" HEIGHT="10"/></Page></alto>'
    )
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert model.predict(tmp_path / "scan.xml")["image"].to_pylist() == ["scan.xml#a"]
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_sigterm_during_predict_leaves_no_partial_file(shop, tmp_path, monkeypatch, suffix):
    model_type = type(oomkit.load(shop / "run"))
    recommend = model_type.recommend

    def interrupted(*arguments):
        yield from recommend(*arguments)
        assert list(tmp_path.iterdir())
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(model_type, "recommend", interrupted)
    assert main(["predict", f"run={shop / 'run'}", f"output={tmp_path / 'top'}{suffix}"]) == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_of_a_huge_text_only_the_start_is_tokenised(tmp_path, monkeypatch):
    model = oomkit.load(stored_run("siamese_lstm-tuned", tmp_path))
    text = "w1 w2 w3 w4 w5 " * 240_000
    expected = model.predict([text[:3000]], export="vectors")["vector"]
    tokenize = corpus.tokenize
    sizes = []
    monkeypatch.setattr(corpus, "tokenize", lambda texts: sizes.append(texts.nbytes) or tokenize(texts))
    assert model.predict([text], export="vectors")["vector"] == expected
    assert 0 < sum(sizes) < len(text) / 100


@pytest.mark.parametrize(
    "options", [{"k": 2.5}, {"k": "3"}, {"k": 0}, {"k": True}, {"similar": "no"}, {"columns": "user"}, {"encoding": 5}]
)
def test_an_option_of_the_wrong_kind_gets_a_message(shop, options):
    with pytest.raises(InputError, match="is not allowed"):
        oomkit.load(shop / "run").predict(["u3"], **options)


def test_so_does_one_on_the_command_line(shop, tmp_path, capsys):
    assert main(["predict", f"run={shop / 'run'}", f"output={tmp_path / 'top.csv'}", "k=2.5"]) == 2
    assert "k=2.5" in capsys.readouterr().err
