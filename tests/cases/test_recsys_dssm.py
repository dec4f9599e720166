import csv
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import REAL_DATA, figure, needs_real_data, predict, torch_threads, train, weights
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from scipy.sparse import csr_array, random_array
from torch import nn

import oomkit
from oomkit.support import heaps, nearest
from oomkit.training.gradients import clip_gradients
from recsys_dssm import (
    Bags,
    Clicks,
    FactoredAdagrad,
    FactoredBag,
    InBatchSoftmaxLoss,
    Recommender,
    SparseBag,
    TwoTowers,
)
from recsys_dssm.io.bags import Sampler
from recsys_dssm.model import Pairs
from recsys_dssm.scoring import metrics as ranking
from recsys_dssm.tuned import kernels
from recsys_dssm.tuned.factored import bag_sums, pending, write_out

# A repeated id, an empty bag, and an id in two bags.
BAGS = Bags(torch.tensor([1, 1, 2, 1, 3, 3]), torch.tensor([0, 3, 3, 6]), torch.tensor([0.5, 1, 2, 3, -1, 0.25]))
DENSE = torch.tensor([[0, 1.5, 2, 0, 0], [0, 0, 0, 0, 0], [0, 3, 0, -0.75, 0]])


def dense_gradient(bag):
    if isinstance(bag, SparseBag):
        return bag.weight.grad.to_dense()
    write_out(bag.weight)
    (factors,) = pending(bag.weight)
    return torch.zeros_like(bag.weight).index_add(0, factors.ids, factors.values)


@pytest.mark.parametrize("kind", [SparseBag, FactoredBag])
def test_bag_with_its_bias_matches_dense_linear_in_value_and_gradient(kind):
    model, linear = TwoTowers({"item": 5}, width=4, dim=None, bag=kind), nn.Linear(5, 4)
    bag, bias, direction = model.tables["item"], model.user_tower.bias, torch.randn(3, 4)
    linear.load_state_dict({"weight": bag.weight.T, "bias": bias})
    ours, theirs = model.embed(model.user_tower, {"item": BAGS}), F.normalize(linear(DENSE))
    ((ours + theirs) * direction).sum().backward()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(dense_gradient(bag), linear.weight.grad.T)
    torch.testing.assert_close(bias.grad, linear.bias.grad)


@given(st.integers(0, 400), st.integers(1, 60), st.integers(1, 70), st.sampled_from([1, 2]))
def test_compiled_update_matches_its_twin(entries, rows, width, threads):
    torch.manual_seed(entries)
    gradient = torch.randint(rows, (entries,)), torch.randint(9, (entries,)), torch.rand(entries), torch.randn(9, width)
    ours = torch.randn(rows, width), torch.rand(rows)
    twins = [tensor.clone() for tensor in ours]
    with torch_threads(threads):
        kernels.update(*ours, *gradient, 0.1, 1e-8)
    kernels.update_in_torch(*twins, *gradient, 0.1, 1e-8)
    torch.testing.assert_close(list(ours), twins, rtol=1e-4, atol=1e-5)


def test_accumulated_and_clipped_update_matches_the_dense_formula_and_spares_other_rows():
    bag = FactoredBag(5, 4)
    dense, optimizer = bag.weight.detach().clone().requires_grad_(), FactoredAdagrad([bag.weight], lr=0.1)
    optimizer.state[bag.weight]["squares"] = torch.ones(5)
    for direction in torch.randn(2, 3, 4):
        ((bag(BAGS) + DENSE @ dense) * direction).sum().backward()
    clip_gradients(bag, 0.1)
    nn.utils.clip_grad_norm_([dense], 0.1)
    optimizer.step()
    expected = dense - 0.1 * dense.grad / (1 + dense.grad.square().mean(dim=1, keepdim=True)).sqrt()
    torch.testing.assert_close(bag.weight, expected)
    assert torch.equal(bag.weight[[0, 4]], dense[[0, 4]])


def test_softmax_corrects_for_popularity_and_ignores_accidental_hits():
    users, items = F.normalize(torch.randn(3, 4)).requires_grad_(), F.normalize(torch.randn(3, 4))
    frequency = torch.tensor([0.5, 0.1, 0.01])
    ours = InBatchSoftmaxLoss(0.1)(users, items, Pairs({"item": BAGS}, {}, None, frequency, torch.tensor([[0], [2]])))
    odds = (users @ items.T / 0.1).exp() / frequency * torch.tensor([[1, 1, 0], [1, 1, 1], [1, 1, 1]])
    plain = -(odds.diag() / odds.sum(dim=1)).log() @ torch.tensor([1 / 6, 4 / 6, 1 / 6])  # by 1 / (1 + bag size)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, users), torch.autograd.grad(plain, users))


@given(st.integers(0, 99), st.floats(0.1, 1), st.integers(1, 12))
def test_a_sampled_bag_is_a_bounded_subset_without_the_answer(seed, keep, limit):
    rng = np.random.default_rng(seed)
    matrix = csr_array(random_array((8, 40), density=0.3, rng=rng).toarray() > 0)
    rows, without = rng.integers(8, size=10), rng.integers(40, size=10)
    bags = Sampler(rng, keep, limit).rows(matrix, rows, without).toarray()
    assert (bags <= matrix[rows].toarray()).all()
    assert not bags[np.arange(10), without].any()
    shortfall = np.minimum(np.ceil(matrix[rows].sum(axis=1) * keep), limit) - bags.sum(axis=1)
    assert set(shortfall) <= {0, 1}


@pytest.mark.parametrize("twin", [False, True])
@given(st.integers(0, 99), st.integers(1, 25))
def test_ranking_in_tiles_matches_a_full_sort_of_what_is_allowed_and_unseen(monkeypatch, twin, seed, k):
    sizes = (heaps, "_QUERIES", 3), (heaps, "_KEYS", 7), (nearest, "_QUERIES", 3), (nearest, "_SCORES_PER_TILE", 20)
    for module, name, size in sizes:
        monkeypatch.setattr(module, name, size)
    if twin:
        monkeypatch.setattr(heaps, "top_k_with_heaps", nearest.top_k_in_torch)
    rng = np.random.default_rng(seed)
    users, items = (torch.from_numpy(rng.normal(size=(count, 3))) for count in (7, 25))
    seen, allowed = rng.random((7, 25)) < 0.3, rng.random(25) < 0.8
    scores = np.where(allowed & ~seen, (users @ items.T).numpy(), -np.inf)
    order = np.argsort(-scores)[:, :k]
    expected = np.where(np.isfinite(np.take_along_axis(scores, order, 1)), order, -1)
    assert nearest.top_k(users, items, k, csr_array(seen), allowed)[1].tolist() == expected.tolist()


@given(st.integers(1, 400), st.integers(1, 60), st.integers(1, 70))
def test_half_rows_are_summed_in_float32_and_rounded_as_by_their_twin(entries, rows, width):
    torch.manual_seed(entries)
    gradient = torch.randint(rows, (entries,)), torch.randint(9, (entries,)), torch.rand(entries), torch.randn(9, width)
    ours = torch.randn(rows, width).bfloat16(), torch.rand(rows)
    bags = Bags(gradient[0], torch.tensor([0, entries // 2, entries]), gradient[2])
    torch.testing.assert_close(bag_sums(ours[0], bags), bag_sums(ours[0].float(), bags), rtol=1e-4, atol=1e-4)
    twins = [tensor.clone() for tensor in ours]
    kernels.update(*ours, *gradient, 0.1, 1e-8)
    kernels.update_in_torch(*twins, *gradient, 0.1, 1e-8)
    torch.testing.assert_close(ours[0], twins[0], rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("update", [kernels.update, kernels.update_in_torch])
def test_steps_far_below_the_last_bit_of_a_half_row_add_up(update):
    gradient = torch.arange(20), torch.zeros(20, dtype=torch.int64), torch.ones(20), torch.ones(1, 64)
    half, full = ((torch.ones(20, 64, dtype=dtype), torch.ones(20)) for dtype in (torch.bfloat16, torch.float32))
    for _ in range(300):  # each step is under a tenth of that bit
        update(*half, *gradient, 5e-4, 1e-10)
        update(*full, *gradient, 5e-4, 1e-10)
    assert 1 - half[0].float().mean().item() == pytest.approx(1 - full[0].mean().item(), rel=0.06)


def test_half_rows_resume_to_the_same_weights(tmp_path):
    settings = "recipe=tuned", "model.bag.half=true", "schedule.decay=0", "task.shortlist=0", "refit=0"
    train(tmp_path / "whole", *settings, "trainer.max_steps=9")
    train(tmp_path / "parts", *settings, "trainer.max_steps=4")
    train(tmp_path / "parts", f"resume={tmp_path / 'parts'}", "trainer.max_steps=9")
    whole, parts = (weights(tmp_path / name, "last.ckpt") for name in ("whole", "parts"))
    assert whole["model.tables.item.weight"].dtype == torch.bfloat16
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)


def test_weights_tell_a_user_s_favourites_from_their_stray_clicks(tmp_path):
    rng, rows = np.random.default_rng(0), ["user,item,plays"]
    for user in range(300):  # each plays five items of their own kind often, and five of another kind once
        for kind, plays in ((user % 6, 30), ((user % 6 + 1 + user // 6 % 5) % 6, 1)):
            rows += [f"u{user},{kind}-{item},{plays}" for item in rng.permutation(15)[:5]]
    (tmp_path / "plays.csv").write_text("\n".join(rows))
    shares, settings = (
        [],
        ("recipe=tuned", f"data.train={tmp_path / 'plays.csv'}", "model.width=32", "data.batch_size=128"),
    )
    for name, more in (("plain", []), ("weighted", ["data.weights=plays"])):
        train(tmp_path / name, *settings, *more)
        top = oomkit.load(tmp_path / name).predict(k=5).to_pylist()
        shares.append(np.mean([int(row["user"][1:]) % 6 == int(row["item"][0]) for row in top]))
    assert shares[0] < 0.7 < 0.9 < shares[1]


def test_recall_and_ndcg_by_hand():
    truth = csr_array(np.array([[1, 0, 1, 1], [0, 0, 0, 1]], dtype=bool))
    recall, ndcg = ranking.recall_and_ndcg(np.array([[1, 2], [0, -1]]), truth)
    assert recall.tolist() == [1 / 3, 0]
    assert ndcg == pytest.approx([(1 / np.log2(3)) / (1 + 1 / np.log2(3)), 0])


@pytest.mark.parametrize("recipe", ["reference", "tuned"])
def test_it_beats_popularity_with_clipping_and_accumulation(tmp_path, recipe):
    settings = "trainer.gradient_clip_val=1", "trainer.accumulate_grad_batches=2", "trainer.max_epochs=6"
    metrics = train(tmp_path, f"recipe={recipe}", *settings)["metrics"]
    assert metrics["val_recall@20"] > 1.3 * metrics["val_popularity_recall@20"]


def test_it_trains_from_plain_python():
    (data := Clicks(generated={"users": 300, "items": 300, "clicks": 5000}, batch_size=64)).setup()
    task = Recommender(data.assets)
    Trainer(max_epochs=10, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(task, data)
    assert task.scores["recall@20"] > task.scores["popularity_recall@20"]
    assert task.predict(["u1"], k=3)["rank"].to_pylist() == [1, 2, 3]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Even users click the even items that they are shown, and odd users the odd ones."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    rows = [(f"{u:03}", f"i{i}", int(u % 2 == i % 2)) for u in range(80) for i in rng.permutation(40)[:20]]
    (folder / "log.csv").write_text("user,item,click\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    (folder / "tags.csv").write_text("id,keyword\n" + "".join(f"i{i},{('null', '007')[i % 2]}\n" for i in range(42)))
    settings = f"data.item_keywords={folder / 'tags.csv'}", "model.width=16", "data.batch_size=64", "task.k=3"
    train(folder / "run", f"data.train={folder / 'log.csv'}", *settings, "trainer.max_epochs=8", "patience=null")
    return folder, rows


def test_predict_follows_the_clicks_keeps_ids_and_order_and_leaves_out_all_that_was_seen(shop, tmp_path, notes):
    folder, log = shop
    (tmp_path / "users.txt").write_text("007\nstranger\n002\n")
    rows = predict(folder / "run", tmp_path / "top.jsonl", f"input={tmp_path / 'users.txt'}", "k=4")
    assert [(row["user"], row["rank"]) for row in rows] == [
        (u, r) for u in ("007", "stranger", "002") for r in (1, 2, 3, 4)
    ]
    assert all(int(row["item"][1:]) % 2 == int(row["user"]) % 2 for row in rows if row["user"] != "stranger")
    assert any("stranger" in note and "popular" in note for note in notes)
    everything = oomkit.load(folder / "run").predict(k=100).to_pylist()
    assert len(everything) == 80 * 22
    assert not {(row["user"], row["item"]) for row in everything} & {row[:2] for row in log}


def test_exported_vectors_give_the_scores(shop):
    model = oomkit.load(shop[0] / "run")
    vectors = {(row["tower"], row["id"]): row["vector"] for row in model.predict(export="vectors").to_pylist()}
    (best,) = model.predict(["007"], k=1).to_pylist()
    assert len(vectors) == 80 + 42
    assert np.dot(vectors["user", "007"], vectors["item", best["item"]]) == pytest.approx(best["score"], abs=1e-5)


def test_fine_tuning_keeps_old_rows_and_history_and_adds_new_ids(shop, tmp_path):
    (tmp_path / "new.csv").write_text("user,item\nnewcomer,i1\nnewcomer,fresh\nnewcomer,i3\n")
    settings = f"data.train={tmp_path / 'new.csv'}", "model.width=16", "trainer.max_steps=1"
    train(tmp_path / "run", f"init_from={shop[0] / 'run'}", "data.keep_earlier=false", *settings)
    old, new = (weights(run)["model.tables.user.weight"] for run in (shop[0] / "run", tmp_path / "run"))
    assert len(new) == len(old) + 1
    assert torch.equal(new[:-1], old)
    assert len(oomkit.load(tmp_path / "run").predict(["007"], k=100)) == 23


def test_a_bad_click_is_refused_by_line_before_a_folder_is_made(tmp_path, capsys):
    (tmp_path / "clicks.csv").write_text("user,item,click\na,b,1\na,c,yes?\n")
    train(tmp_path / "run", f"data.train={tmp_path / 'clicks.csv'}", status=2)
    assert 'clicks.csv, line 3: the click is "yes?"' in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(("recipe", "floor"), [("reference", 0.20), ("tuned", 0.36)])
def test_recall_on_citeulike(tmp_path, recipe, floor):
    data = REAL_DATA / "recsys" / "citeulike-a"
    keywords = [f"data.item_keywords={data / 'item_keywords.csv'}"] * (recipe == "tuned")
    result = train(
        tmp_path / "run",
        f"recipe={recipe}",
        f"data.train={data / 'train.csv'}",
        f"data.test={data / 'test.csv'}",
        *keywords,
    )
    wanted, offered = defaultdict(set), defaultdict(set)
    for row in csv.DictReader((data / "test.csv").read_text().splitlines()):
        wanted[row["user"]].add(row["item"])
    for row in predict(tmp_path / "run", tmp_path / "top.jsonl"):
        offered[row["user"]].add(row["item"])
    recall = np.mean([len(items & offered[user]) / len(items) for user, items in wanted.items()])
    figure("accuracy", "citeulike-a", recipe, recall)
    assert recall >= floor
    assert recall == pytest.approx(result["metrics"]["test_recall@20"], abs=1e-3)


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(
    ("name", "ending", "floors"), [("ml-100k", "csv", (0.36, 0.4)), ("gowalla", "txt.gz", (0.188, 0.15))]
)
def test_recall_on_a_dense_log_and_on_a_published_benchmark(tmp_path, name, ending, floors):
    files = [f"data.{split}={REAL_DATA / 'recsys' / name / split}.{ending}" for split in ("train", "test")]
    metrics = train(tmp_path, "recipe=tuned", *files, *["data.layout=adjacency"] * (name == "gowalla"))["metrics"]
    figure("accuracy", name, "tuned", metrics["test_recall@20"])
    figure("accuracy", name, "ndcg", metrics["test_ndcg@20"])
    assert metrics["test_recall@20"] >= floors[0] and metrics["test_ndcg@20"] >= floors[1]


@pytest.mark.slow
@needs_real_data
def test_items_that_training_never_saw_are_served_from_their_keywords(tmp_path):
    """A tenth of the items are left out, and each user's clicks among them are sought among those alone."""
    data = REAL_DATA / "recsys" / "citeulike-a"
    clicks, tags = (
        pd.read_csv(data / name, dtype=str, keep_default_na=False) for name in ("train.csv", "item_keywords.csv")
    )
    new = clicks.item.drop_duplicates().sample(frac=0.1, random_state=0)
    old, wanted = clicks[~clicks.item.isin(new)], clicks[clicks.item.isin(new)]
    wanted, is_new = wanted[wanted.user.isin(old.user)], tags.iloc[:, 0].isin(new)
    oomkit.train("recipe=tuned", {"data.train": old, "data.item_keywords": tags[~is_new]}, out=tmp_path)
    users = wanted.user.unique().tolist()
    top = oomkit.load(tmp_path).predict(users, items=new.tolist(), item_keywords=tags[is_new]).to_pandas()

    items, words = pd.Index(pd.concat([tags.iloc[:, 0], clicks.item]).unique()), tags.iloc[:, 1].factorize()[0]
    rarity = np.log(len(items) / np.bincount(words))
    profiles = csr_array((rarity[words], (items.get_indexer(tags.iloc[:, 0]), words)), shape=(len(items), len(rarity)))
    profiles = profiles.multiply(1 / np.sqrt(profiles.power(2).sum(axis=1)).clip(min=1e-9)[:, None]).tocsr()
    own = old[old.user.isin(users)]
    places = pd.Index(users).get_indexer(own.user), items.get_indexer(own.item)
    bags = csr_array((np.ones(len(own)), places), shape=(len(users), len(items)))
    best = np.argsort(-(bags @ (profiles @ profiles[items.get_indexer(new)].T)).toarray())[:, :20]
    rivals = pd.DataFrame({"user": np.repeat(users, 20), "item": new.to_numpy()[best.ravel()]})
    recalls = [
        wanted.merge(lists, how="left", indicator=True).eval("hit = _merge == 'both'").groupby("user").hit.mean().mean()
        for lists in (top, rivals)
    ]
    figure("after", "citeulike-a", "cold", recalls[0])
    figure("after", "citeulike-a", "cold by TF-IDF", recalls[1])
    assert recalls[0] > 0.9 * recalls[1]


@given(st.integers(0, 99), st.integers(1, 12), st.floats(0, 1))
def test_the_popular_list_is_the_order_without_what_was_seen(seed, k, density):
    rng = np.random.default_rng(seed)
    order, seen = rng.permutation(12), rng.random((5, 12)) < density
    expected = [([item for item in order if not own[item]] + [-1] * k)[:k] for own in seen]
    assert ranking.most_popular(order, csr_array(seen), k).tolist() == expected
