import gzip

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import REAL_DATA, damaged, damages, figure, matrix, needs_real_data, predict, train
from hypothesis import given
from hypothesis import strategies as st
from scipy import io, sparse, spatial
from scipy import io as scipy_io
from scipy.special import expit

import oomkit
from latent_space import Bernoulli, CompiledBernoulli, Graph, GraphLoss, LatentSpace, Sample
from latent_space.data import Edges
from latent_space.graph import edges as edge_tools
from latent_space.graph.edges import components
from latent_space.graph.known import KnownEdges
from latent_space.graph.start import pivot_layout
from latent_space.io.files import read_listing
from latent_space.io.generate import generate_pairs
from latent_space.scoring.pairs import probabilities
from oomkit.data.reader import ReadOptions
from oomkit.memory import trace
from oomkit.support.units import MiB
from oomkit.training.metrics import auc


def random_edges(nodes, density, seed=0):
    return np.stack(np.triu(np.random.default_rng(seed).random((nodes, nodes)) < density, k=1).nonzero())


def dense_loss(model, edges):
    """The original's formula, in float64."""
    positions, n = model.positions.double(), len(model.positions)
    own = torch.zeros(n) if model.node_bias is None else model.node_bias.double()
    logits = model.bias + own[:, None] + own - ((positions[:, None] - positions).square().sum(-1) + 1e-4).sqrt()
    adjacency = torch.zeros(n, n)
    adjacency[edges[0], edges[1]] = adjacency[edges[1], edges[0]] = 1
    return -((adjacency * F.logsigmoid(logits) + (1 - adjacency) * F.logsigmoid(-logits)) * (1 - torch.eye(n))).sum()


def gradient(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("likelihood", [Bernoulli, CompiledBernoulli])
@pytest.mark.parametrize(("nodes", "dim", "spread"), [(2, 1, 1), (700, 2, 3), (700, 2, 80), (90, 7, 0.5), (40, 2, 0)])
def test_exact_loss_matches_the_dense_formula_in_value_and_gradient(likelihood, nodes, dim, spread):
    model, edges = LatentSpace(nodes, dim, node_bias=True), random_edges(nodes, 1 if nodes == 2 else 0.05)
    model.positions.data *= spread
    model.node_bias.data.normal_()
    ours = GraphLoss(likelihood())(model, Sample(torch.from_numpy(edges), torch.arange(nodes)[None], edges.shape[1]))
    theirs = dense_loss(model, edges)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    expected = gradient(theirs, model)
    assert (gradient(ours, model) - expected).norm() < 1e-5 * expected.norm()


def test_the_mean_of_the_sampled_gradient_converges_to_the_exact_one():
    model, edges, rng = LatentSpace(50, node_bias=True), random_edges(50, 0.1), np.random.default_rng(0)
    exact, samples = (
        gradient(dense_loss(model, edges), model),
        Edges(KnownEdges(edges, 50), batch_size=30, group_size=12),
    )
    draws = [samples.collate(rng.integers(len(samples), size=30), rng) for _ in range(3200)]
    estimates = torch.stack([gradient(GraphLoss(CompiledBernoulli())(model, draw), model) for draw in draws])
    few, many = ((estimates[:count].mean(dim=0) - exact).norm() for count in (20, 3200))
    assert many < few / 4
    # What error is left is as large as chance makes it, for the bias too.
    scores = (estimates.mean(dim=0) - exact) / (estimates.std(dim=0) / 3200**0.5)
    assert scores.square().mean() < 1.5
    assert scores.abs().max() < 4


@pytest.mark.parametrize(("likelihood", "limit"), [(CompiledBernoulli, 2 * MiB), (Bernoulli, 32 * MiB)])
def test_the_exact_loss_needs_no_square_of_memory(likelihood, limit):
    with trace() as memory:
        likelihood().all_pairs(torch.randn(1, 5000, 2, requires_grad=True), torch.zeros(1, 5000)).backward()
    assert memory.report.peak_tensor_bytes < limit  # the dense differences alone are 190 MiB


@pytest.mark.parametrize("logit", [0.0, -25.0, 200.0])
def test_the_compiled_sum_neither_overflows_nor_rounds_to_nothing(logit):
    nodes = 2100  # several tiles, and several bands of rows in each job
    loss = CompiledBernoulli().all_pairs(torch.zeros(1, nodes, 2), torch.full((1, nodes), (logit + 0.01) / 2))
    assert loss.item() == pytest.approx(nodes * (nodes - 1) / 2 * np.logaddexp(0, logit), rel=1e-5, abs=0)


@pytest.mark.parametrize("settings", [("data.exact=true",), ("data.group_size=128",)])
def test_the_fit_recovers_the_model_that_drew_the_graph(tmp_path, settings):
    rng = np.random.default_rng(0)
    truth = rng.normal(scale=2.5, size=(500, 2))
    adjacency = np.triu(rng.random((500, 500)) < expit(1.5 - spatial.distance_matrix(truth, truth)), k=1)
    sparse.save_npz(tmp_path / "graph.npz", sparse.csr_array(adjacency))
    train(
        tmp_path / "run", "case=latent_space", f"data.train={tmp_path / 'graph.npz'}", "trainer.max_epochs=8", *settings
    )
    task = oomkit.load(tmp_path / "run")
    found = np.array(task.predict()["position"].to_pylist())
    assert spatial.procrustes(truth, found)[2] < 0.05
    assert spatial.distance.pdist(found).mean() == pytest.approx(spatial.distance.pdist(truth).mean(), rel=0.08)
    assert task.model.bias.item() == pytest.approx(1.5, abs=0.2)
    expected_edges = probabilities(task.model, torch.triu_indices(500, 500, 1), task.assets.density).sum().item()
    assert expected_edges == pytest.approx(adjacency.sum(), rel=0.02)


def test_the_start_unfolds_a_grid():
    grid = np.argwhere(np.ones((12, 12)))
    edges = np.stack(np.triu(spatial.distance_matrix(grid, grid) == 1).nonzero())
    assert spatial.procrustes(grid, pivot_layout(edges, 144, 2, np.random.default_rng(0)))[2] < 0.02


@given(st.integers(4, 30), st.floats(0.1, 0.9), st.integers(1, 100))
def test_held_out_edges_cut_no_component_and_negatives_are_never_edges(nodes, density, count):
    edges, rng = np.unique(np.c_[random_edges(nodes, density, count), [0, 1]], axis=1), np.random.default_rng(count)
    held_out = edge_tools.removable(edges, nodes, count, rng)
    before = components(edges, nodes)
    assert components(edges[:, ~held_out], nodes).max() == before.max()
    assert held_out.sum() == min(count, edges.shape[1] - nodes + before.max() + 1)
    if edges.shape[1] < nodes * (nodes - 1) // 2:
        negatives = [
            tuple(pair) for pair in edge_tools.non_edges(edge_tools.keys_of(edges, nodes), nodes, count, rng).T
        ]
        assert len(set(negatives)) == len(negatives) > 0
        assert all(a < b for a, b in negatives)
        assert not set(negatives) & set(map(tuple, edges.T))


def test_both_directions_are_merged_before_the_split_and_counted(tmp_path, notes):
    pairs = random_edges(30, 0.3).T
    lines = ["# FromNodeId\tToNodeId", *(f"n{a}\tn{b}\t1\nn{b}\tn{a}\t2" for a, b in pairs), "n3\tn3\t1", "x\tx\t1"]
    (tmp_path / "graph.txt.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    (data := Graph(tmp_path / "graph.txt.gz")).setup()
    assert any(note.startswith(f"Dropped 2 self-loops and merged {len(pairs)} repeats") for note in notes)
    assert any(note.startswith(f"31 nodes and {len(pairs)} edges, in 2 components") for note in notes)
    assert not set(map(tuple, data.splits["val"].pairs.T)) & set(map(tuple, data.training_edges.T))


MARKET = b"%%MatrixMarket matrix coordinate real symmetric\n% a comment\n4 4 3\n2 1 1.5\n3 2 1\n4 4 1\n"


def test_a_dense_adjacency_matrix_is_not_taken_for_an_edge_list(tmp_path, capsys):
    np.savetxt(tmp_path / "graph.csv", np.eye(6, k=1), fmt="%d", delimiter=",")
    train(tmp_path / "run", "case=latent_space", f"data.train={tmp_path / 'graph.csv'}", status=2)
    assert "looks like an adjacency matrix" in capsys.readouterr().err


def test_matrix_market_counts_from_one_and_npz_from_zero(tmp_path):
    (tmp_path / "g.mtx").write_bytes(b"\xef\xbb\xbf" + MARKET.replace(b"\n", b"\r\n"))
    (tmp_path / "plain.mtx").write_bytes(MARKET)
    sparse.save_npz(tmp_path / "g.npz", io.mmread(tmp_path / "plain.mtx").tocsr())
    market, npz = (read_listing(tmp_path / name, ReadOptions()) for name in ("g.mtx", "g.npz"))
    assert (market.names.to_pylist(), npz.names.to_pylist()) == (list("1234"), list("0123"))
    assert set(map(tuple, market.pairs.T)) == set(map(tuple, npz.pairs.T)) == {(0, 1), (1, 0), (1, 2), (2, 1), (3, 3)}


@given(st.sampled_from(["g.mtx", "g.npz"]), damages)
def test_a_damaged_matrix_is_read_or_refused(tmp_path, name, damage):
    sparse.save_npz(tmp_path / "whole.npz", sparse.eye_array(4, format="csr"), compressed=False)
    (tmp_path / name).write_bytes(damaged(MARKET if name == "g.mtx" else (tmp_path / "whole.npz").read_bytes(), damage))
    try:
        listing = read_listing(tmp_path / name, ReadOptions())
    except oomkit.InputError as error:
        assert name in str(error)
    else:
        assert listing.pairs.max(initial=-1) < len(listing.names)


def test_a_complete_graph_is_refused_and_a_tree_trains_without_validation(tmp_path, capsys):
    (tmp_path / "complete.txt").write_text("a b\nb c\na c\n")
    train(tmp_path / "no", "case=latent_space", f"data.train={tmp_path / 'complete.txt'}", status=2)
    assert "no non-edges" in capsys.readouterr().err
    (tmp_path / "tree.txt").write_text("".join(f"{node // 2} {node}\n" for node in range(1, 30)))
    train(tmp_path / "run", "case=latent_space", f"data.train={tmp_path / 'tree.txt'}", "trainer.max_epochs=3")
    near, far = oomkit.load(tmp_path / "run").predict([(14, 29), (16, 29)])["score"].to_pylist()
    assert near > 10 * far


@pytest.mark.parametrize(("recipe", "dim"), matrix([("reference", 2), ("tuned", 5)], ("tuned", 5)))
def test_it_predicts_links_and_loose_nodes_stay_near(tmp_path, recipe, dim):
    lines = [f"{a:04},{b:04}" for a, b in generate_pairs(400, 10, seed=0).T] + ["alone,alone", "two,together"]
    (tmp_path / "graph.csv").write_text("\n".join(lines))
    settings = f"recipe={recipe}", f"model.dim={dim}", f"data.train={tmp_path / 'graph.csv'}", "trainer.max_epochs=10"
    assert train(tmp_path / "run", "case=latent_space", *settings)["metrics"]["val_auc"] > 0.85
    positions = {row["node"]: row["position"] for row in predict(tmp_path / "run", tmp_path / "positions.jsonl")}
    radii = np.linalg.norm(np.array(list(positions.values())), axis=1)
    assert len(positions["0007"]) == dim
    assert radii.max() < 3 * np.quantile(radii, 0.9)
    pairs = [("two", "together"), ("two", "alone"), ("0007", "stranger")]
    edge, non_edge, unknown = oomkit.load(tmp_path / "run").predict(pairs)["score"].to_pylist()
    assert edge > 2 * non_edge
    assert unknown == pytest.approx(0.02, abs=0.01)  # the density


FLOORS = {"cora": (0.75, 0.79), "ca-grqc": (0.905, 0.93), "ca-astroph": (0.915, 0.942), "ca-condmat": (0.90, 0.93)}


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize("recipe", ["reference", "tuned"])
@pytest.mark.parametrize("graph", FLOORS)
def test_auc_on_real_graphs(tmp_path, graph, recipe):
    data = REAL_DATA / "graphs" / graph
    files = (
        f"data.train={data / 'train.txt'}",
        f"data.test={data / 'test_pos.txt'}",
        f"data.test_negatives={data / 'test_neg.txt'}",
    )
    result = train(tmp_path / "run", "case=latent_space", f"recipe={recipe}", *files)
    edges, others = (
        [row["score"] for row in predict(tmp_path / "run", tmp_path / "scores.jsonl", f"input={data / name}")]
        for name in ("test_pos.txt", "test_neg.txt")
    )
    score = auc(np.array(edges + others), np.arange(len(edges + others)) < len(edges))
    figure("accuracy", graph, recipe, score)
    assert score == pytest.approx(result["metrics"]["test_auc"], abs=1e-4)
    assert score >= FLOORS[graph][recipe == "tuned"]
    for name in "recall@10", "walks_recall@10":
        figure("links", graph, f"{recipe} {name}", result["metrics"][f"test_{name}"])
    assert recipe != "tuned" or result["metrics"]["test_recall@10"] >= result["metrics"]["test_walks_recall@10"]


@pytest.mark.parametrize("name", ["big.mtx", "big.npz"])
def test_a_tiny_matrix_that_declares_millions_of_nodes_is_refused(tmp_path, name):
    matrix = sparse.coo_array(([1, 1], ([0, 1], [1, 2])), shape=(20_000_000,) * 2)
    sparse.save_npz(tmp_path / "big.npz", matrix)
    scipy_io.mmwrite(tmp_path / "big.mtx", matrix)
    with pytest.raises(oomkit.InputError, match="declares 20,000,000 nodes, but has only 2 entries"):
        Graph(tmp_path / name).setup()


def test_validation_edges_that_were_all_trained_on_are_refused(tmp_path):
    (tmp_path / "train.txt").write_text("1 2\n2 3\n3 1\n3 4\n4 5\n")
    (tmp_path / "val.txt").write_text("2 1\n4 4\n")
    with pytest.raises(oomkit.InputError, match=r"val\.txt has no sample"):
        Graph(tmp_path / "train.txt", tmp_path / "val.txt").setup()
