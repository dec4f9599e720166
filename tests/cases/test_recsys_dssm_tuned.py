"""The second stage: neighbours, and the weights that a run chooses for them."""

import numpy as np
import pytest
from helpers import train
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import oomkit
from recsys_dssm import neighbours
from recsys_dssm.catalogue import Catalogue
from recsys_dssm.tuned import FEATURES, Reranker, describe


def sparse(rng, *shape):
    return csr_array(rng.random(shape, dtype=np.float32) * (rng.random(shape) < 0.3))


@given(st.integers(0, 99), st.integers(1, 12), st.integers(1, 200))
def test_products_in_blocks_match_the_dense_product(monkeypatch, seed, count, budget):
    monkeypatch.setattr(neighbours, "_TERMS_PER_BLOCK", budget)
    monkeypatch.setattr(neighbours, "_ROWS_PER_BLOCK", 4)
    rng = np.random.default_rng(seed)
    left, right, norms, columns = (
        sparse(rng, 9, 6),
        sparse(rng, 6, 10),
        1 + rng.random(10),
        rng.integers(10, size=(9, 3)),
    )
    dense = left.toarray() @ right.toarray()
    assert neighbours.product_at(left, right, columns) == pytest.approx(np.take_along_axis(dense, columns, 1), abs=1e-6)
    dense = dense / norms
    dense[dense < np.sort(dense)[:, -min(count, 10), None]] = 0
    assert neighbours.nearest(left, right, count, norms).toarray() == pytest.approx(dense, abs=1e-6)


def test_a_huge_bag_of_bestsellers_costs_a_bounded_number_of_terms():
    bag, clickers = csr_array(np.ones((1, 600), dtype=bool)), csr_array(np.ones((600, 3000), dtype=bool))
    assert neighbours.product_at(bag, clickers, np.arange(3000)[None]).sum() == 256 * 1024


def test_a_stranger_with_a_users_bag_gets_that_users_features():
    rng = np.random.default_rng(0)
    clicks, keywords = sparse(rng, 30, 40) > 0, sparse(rng, 40, 8) > 0
    catalogue = Catalogue(clicks, clicks, keywords, csr_array((30, 8), dtype=bool))
    items, cosines = rng.integers(40, size=(30, 5)), rng.random((30, 5))
    together = describe(catalogue, clicks, items, cosines)
    alone = describe(catalogue, csr_array(clicks[[7]].toarray()), items[[7]], cosines[[7]])
    assert np.array_equal(alone[0], together[7])
    assert together[..., 4:].std(axis=(0, 1)).min() > 0.1


def shortlists(users, worth):
    """One hit in each list of 30, which follows the cosine and, by `worth`, the last feature."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(users, 30, len(FEATURES))).astype(np.float32)
    features[..., 0], features[..., 1] = 1, -np.sort(-0.07 * features[..., 1])
    logits = features[..., 1] / 0.07 + worth * features[..., -1] + rng.gumbel(size=(users, 30))
    return features, logits == logits.max(axis=1, keepdims=True), np.ones(users, dtype=int)


def test_a_feature_that_tells_is_taken_up_and_no_bonus_is_negative():
    features, hits, wanted = shortlists(600, worth=2)
    reordered = (reranker := Reranker(30)).fit(features, hits, wanted, k=3)
    assert reordered[:, :3].sum() > 1.5 * hits[:, :3].sum()
    features[0, 20:] = 0  # a user with few unseen items
    bonus = reranker(features) - features[..., 1]
    assert np.isneginf(bonus[0, 20:]).all()
    assert bonus[0, :20].min() == 0
    assert bonus[1:].min() == 0


@pytest.mark.parametrize(("users", "worth", "earlier"), [(600, 0, 1), (60, 2, 0)])
def test_with_features_of_noise_or_few_users_the_towers_order_stands(users, worth, earlier):
    features, hits, wanted = shortlists(users, worth)
    (reranker := Reranker(30)).form += earlier
    assert np.array_equal(reranker.fit(features, hits, wanted, k=3), hits)
    assert not reranker.in_use


def test_too_few_users_do_not_undo_the_weights_that_fine_tuning_starts_from():
    (reranker := Reranker(30)).fit(*shortlists(600, 2), k=3)
    learnt, (features, hits, wanted) = reranker.form.clone(), shortlists(60, 2)
    assert reranker.fit(features, hits, wanted, k=3)[:, :3].sum() > hits[:, :3].sum()
    assert reranker.form.equal(learnt)


def test_a_run_stores_its_choice_and_predicts_with_it_for_any_k(tmp_path):
    sizes = "data.generated.users=1500", "data.generated.items=600", "data.generated.clicks=20000"
    metrics = train(tmp_path, "recipe=tuned", *sizes, "task.shortlist=100", "trainer.max_steps=5")["metrics"]
    assert metrics["val_recall@20"] > 1.2 * metrics["val_towers_recall@20"]
    task, users = oomkit.load(tmp_path), ["u3", "stranger", "u4"]
    few, many = task.predict(users, k=5).to_pylist(), task.predict(users, k=1000).to_pylist()
    assert few == [row for row in many if row["rank"] <= 5]
    scores = [row["score"] for row in many if row["user"] == "u3"]
    assert scores == sorted(scores, reverse=True)
    task.reranker = None
    plain = task.predict(users, k=1000).to_pylist()
    assert [row["item"] for row in many] != [row["item"] for row in plain]
    for part in (lambda row: row["rank"] > 100, lambda row: row["user"] == "stranger"):
        assert list(filter(part, many)) == list(filter(part, plain))
