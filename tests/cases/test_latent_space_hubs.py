"""Hubs, heavy edges, and whether the positions alone still tell edges from other pairs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import REAL_DATA, matrix, train
from scipy.spatial.distance import pdist

import oomkit
from latent_space import Bernoulli, GraphLoss, LatentSpace
from latent_space.graph.known import KnownEdges
from latent_space.tuned.data import WalkedEdges
from oomkit.training.metrics import auc

CASE = "case=latent_space"
ASOIAF = REAL_DATA / "graphs" / "asoiaf" / "edges.csv"
NODES, COMMUNITIES, HUBS = 480, 8, 16


def write_communities(path):
    """Write communities with two hubs each, where an edge between hubs is a thousand times as heavy as the others."""
    rng = np.random.default_rng(0)
    pairs = np.stack(np.triu_indices(NODES, k=1))
    hubs = (pairs < HUBS).sum(axis=0)
    is_inside = np.equal(*(pairs % COMMUNITIES))
    chances = np.where(is_inside, np.array([0.04, 0.7, 0.7])[hubs], np.array([0.0005, 0.02, 0.4])[hubs])
    weights = np.where(hubs == 2, 1000, 1) * rng.integers(1, 4, len(hubs))
    rows = np.vstack([pairs, weights]).T[rng.random(len(hubs)) < chances]
    np.savetxt(path, rows, "%d", delimiter=",", header="source,target,calls", comments="")


def layout_auc(run):
    """Return the AUC of the exported positions' distances, for all edges against all other pairs."""
    task = oomkit.load(run)
    positions = np.array(task.predict()["position"].to_pylist())
    is_edge = task.assets.known().graph.toarray()[np.triu_indices(len(positions), k=1)] > 0
    return auc(-pdist(positions), is_edge)


@pytest.mark.parametrize(
    ("recipe", "weights"), matrix([("tuned", "calls"), ("tuned", "null"), ("reference", "calls")], ("tuned", "calls"))
)
def test_hubs_stay_in_their_communities(tmp_path, recipe, weights):
    write_communities(tmp_path / "edges.csv")
    settings = f"recipe={recipe}", f"data.train={tmp_path / 'edges.csv'}", f"data.weights={weights}"
    train(tmp_path / "run", CASE, *settings, "trainer.max_epochs=6")
    assert layout_auc(tmp_path / "run") > 0.87


def test_a_pair_that_many_walks_reach_cannot_make_the_loss_negative():
    leaves = np.arange(2, 42)
    edges = np.stack([np.repeat([0, 1], 40), np.tile(leaves, 2)])  # two hubs with the same neighbours
    sample = WalkedEdges(KnownEdges(edges, 42), 80, 42, walk=0.7).collate(np.arange(80), np.random.default_rng(0))
    model = LatentSpace(42, node_bias=True)
    # Both hubs move far out and their biases make up for it, so only the logit of their own pair grows.
    model.positions.data.zero_()
    model.positions.data[:2, 0] = 1000
    model.node_bias.data[:2] = 1000
    assert GraphLoss(Bernoulli())(model, sample) > 0


def test_however_heavy_one_edge_is_the_others_keep_half_their_share():
    ring = np.stack([np.arange(9), (np.arange(9) + 1) % 9])
    shares = KnownEdges(ring, 9, np.array([1e12] + [1.0] * 8)).shares
    np.testing.assert_allclose(shares / shares[0], [1, 0.5, 1, 1, 1, 1, 1, 1, 0.5], rtol=1e-6)


def test_the_walks_that_rank_links_follow_the_weights_as_they_were_read():
    graph = KnownEdges(np.array([[0, 0], [1, 2]]), 3, np.array([1.0, 9.0])).graph
    assert graph[0, 2] == pytest.approx(9 * graph[0, 1])


def test_distance_auc_ignores_the_biases_and_takes_an_unknown_node_for_a_random_one(tmp_path, monkeypatch):
    train(tmp_path / "run", CASE, "recipe=tuned", "trainer.max_epochs=1")
    task = oomkit.load_task(tmp_path / "run").requires_grad_(False)
    task.trainer = SimpleNamespace(testing=False)
    monkeypatch.setattr(type(task), "scored_split", SimpleNamespace(known=None))
    monkeypatch.setattr(task, "score_lists", lambda held_out, known: {})
    task.model.positions[:3] = torch.tensor([[0, 0], [0, 0.1], [0, 1000]])
    task.model.node_bias[:3] = torch.tensor([-10.0, -10, 1020])
    pairs = torch.tensor([[0, 0, 0], [1, -1, 2]])  # near, unknown, and far but likely
    records = {name: np.asarray(values) for name, values in task.evaluate((pairs, np.array([1, 1, 0]))).items()}
    assert records["distance"][1] == pytest.approx(np.sqrt(np.mean(pdist(task.model.positions) ** 2)), rel=1e-4)
    scores = task.score(records)
    assert scores["distance_auc"] == 1
    assert scores["auc"] == 0


@pytest.mark.slow
@pytest.mark.skipif(not ASOIAF.exists(), reason="set OOMKIT_TEST_DATA to the real data's folder")
@pytest.mark.parametrize("recipe", ["reference", "tuned"])
def test_distance_alone_tells_the_edges_of_a_real_graph_with_heavy_hubs(tmp_path, recipe):
    result = train(tmp_path / "run", CASE, f"recipe={recipe}", f"data.train={ASOIAF}", "data.weights=weight")
    assert layout_auc(tmp_path / "run") > 0.89
    assert result["metrics"]["val_distance_auc"] > 0.82  # of 141 edges, so its standard error is 0.02
