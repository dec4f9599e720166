import re

import networkx as nx
import numpy as np
import pytest
from helpers import figure, matrix, predict, train
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import oomkit
from latent_space import Graph
from latent_space.graph.edges import adjacency, distinct, keys_of, pairs_of
from latent_space.graph.known import KnownEdges
from latent_space.graph.walks import MAX_STARTS, MAX_STEPS, Walks
from latent_space.io.generate import generate_pairs
from latent_space.tuned.data import WalkedEdges

CASE = "case=latent_space"
HOSTILE = "</script><img src=x onerror=document.title='ran'>"


def simple(pairs, nodes):
    return pairs_of(distinct(keys_of(pairs, nodes)[pairs[0] != pairs[1]]), nodes)


@given(st.integers(3, 40), st.integers(0, 99), st.booleans())
def test_the_compiled_walks_are_the_powers_of_the_matrix_of_one_step(nodes, seed, weighted):
    rng = np.random.default_rng(seed)
    edges = simple(np.append(rng.integers(nodes, size=(2, 2 * nodes)), [[0], [1]], axis=1), nodes)
    graph = adjacency(edges, nodes, rng.uniform(0.1, 3, edges.shape[1]).astype(np.float32) if weighted else None)
    dense = graph.toarray().astype(float)
    step, linked = dense / dense.sum(axis=1, keepdims=True).clip(min=1e-9), dense > 0
    ends = Walks(graph).ends(np.arange(nodes), nodes, np.zeros((nodes, 0)))
    rows, places = np.nonzero(ends.targets >= 0)
    is_new = ~linked & ~np.eye(nodes, dtype=bool)
    for found, expected in zip(ends[1:], (step @ step, step @ step @ step, linked @ linked.astype(int)), strict=True):
        spread = np.zeros((nodes, nodes))
        spread[rows, ends.targets[rows, places]] = found[rows, places]
        np.testing.assert_allclose(spread, expected * is_new, atol=1e-6)


def test_a_walk_through_a_hub_reaches_a_bounded_number_of_nodes():
    star = np.stack([np.zeros(50_000, int), np.arange(1, 50_001)])
    ends = Walks(adjacency(star, 50_001)).ends(np.array([7]), 50_000, np.zeros((1, 0)))
    assert 100 < np.sum(ends.targets >= 0) <= MAX_STEPS * (1 + MAX_STARTS) and np.sum(ends.two > 0) <= MAX_STEPS


def test_a_step_of_training_follows_the_weights():
    known = KnownEdges(np.array([[0, 0, 1], [1, 2, 2]]), 3, np.array([1.0, 9.0, 9.0]))
    edges = WalkedEdges(known, 3, 3, walk=0.5)
    assert np.mean(edges.step(np.zeros(1000, int), np.arange(1000) / 1000) == 2) == pytest.approx(0.9, abs=0.002)


@pytest.fixture(scope="module", params=["reference", "tuned"])
def trained(request, tmp_path_factory):
    """A run on a graph with a hub that is tied to all but three nodes, and with a name that is HTML."""
    folder, names = tmp_path_factory.mktemp("links"), [f"n{number}" for number in range(299)] + [HOSTILE]
    edges = simple(np.append(generate_pairs(300, 6, 0), [[0] * 296, range(1, 297)], axis=1), 300)
    edges = np.append(edges[:, (edges[0] > 0) | (edges[1] < 297)], [[1, 1, 1], [297, 298, 299]], axis=1)
    (folder / "edges.tsv").write_text("source\ttarget\n" + "".join(f"{names[a]}\t{names[b]}\n" for a, b in edges.T))
    train(folder / "run", CASE, f"recipe={request.param}", f"data.train={folder / 'edges.tsv'}", "trainer.max_epochs=2")
    return folder / "run", {(names[a], names[b]) for a, b in np.append(edges, edges[::-1], axis=1).T}


def test_each_node_gets_k_new_links_in_order_and_never_a_known_one(tmp_path, trained, notes):
    run, known = trained
    lists = {}
    for row in predict(run, tmp_path / "all.jsonl", "k=10"):
        lists.setdefault(row["node"], []).append(row)
    assert {len(rows) for node, rows in lists.items() if node != "n0"} == {10} and len(lists["n0"]) == 3
    for node, rows in lists.items():
        assert [row["rank"] for row in rows] == list(range(1, len(rows) + 1))
        assert sorted(rows, key=lambda row: -row["score"]) == rows
        targets = {row["target"] for row in rows}
        assert len(targets) == len(rows) and node not in targets and not any((node, one) in known for one in targets)
    (tmp_path / "nodes.txt").write_text("n5\nstranger\n")
    assert predict(run, tmp_path / "some.jsonl", "k=10", f"input={tmp_path / 'nodes.txt'}") == lists["n5"]
    assert any("1 unknown node(s)" in note for note in notes)


@pytest.mark.parametrize("trained", ["reference"], indirect=True)
def test_without_a_scorer_the_links_are_the_likeliest_of_all_pairs(trained):
    model = oomkit.load(trained[0])
    others = [name for name in model.assets.nodes.to_pylist() if name != "n5" and ("n5", name) not in trained[1]]
    scores = np.sort(model.predict([("n5", name) for name in others])["score"])[::-1]
    np.testing.assert_allclose(model.predict(["n5"], k=40)["score"], scores[:40], rtol=1e-4)


def test_the_report_needs_no_network_and_keeps_names_as_text(trained):
    page = (trained[0] / "report.html").read_text()
    assert "<canvas" in page and "onerror" in page and "<img src=x" not in page and "://" not in page
    assert re.search(r'class="verdict">\s*<p>On the validation data, a node&#39;s top 10 hold [\d.]+%', page)


@pytest.mark.parametrize("recipe", matrix(["reference", "tuned"], "tuned"))
def test_planted_weights_raise_the_held_out_scores(tmp_path, recipe):
    rng = np.random.default_rng(0)
    true, noise = rng.permutation(simple(generate_pairs(500, 10, 0), 500).T), rng.integers(500, size=(3000, 2))
    rows = [f"{a},{b},{weight}" for edges, weight in ((true[400:], 10), (noise, 1)) for a, b in edges]
    (tmp_path / "train.csv").write_text("\n".join(["source,target,calls", *rows]))
    np.savetxt(tmp_path / "test.txt", true[:400], "%d")
    settings = CASE, f"recipe={recipe}", f"data.train={tmp_path / 'train.csv'}", f"data.test={tmp_path / 'test.txt'}"
    plain, weighted = (
        train(tmp_path / name, *settings, "trainer.max_epochs=4", f"data.weights={name}")["metrics"]
        for name in ("null", "calls")
    )
    print({name: (plain[name], weighted[name]) for name in ("test_auc", "test_recall@10")})
    assert weighted["test_auc"] > plain["test_auc"] and weighted["test_recall@10"] > plain["test_recall@10"] + 0.03


FILES = {
    "a.csv": ("calls", "from;to;time;calls\n1;2;9;1,5\n2;1;8;1\n2;3;7;4\n3;4;6;0\n4;1;5;2\n"),
    "a.txt": (2, "1 2 2.5\n2 3 4\n4 1 2\n"),
    "out.a": ("value", "% sym positive\n1 2 2.5\n2 3 4\n4 1 2\n"),
    "a.mtx": ("value", "%%MatrixMarket matrix coordinate real general\n4 4 3\n1 2 2.5\n2 3 4\n4 1 2\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_weights_are_read_and_summed_over_repeats_and_0_is_no_edge(tmp_path, name):
    column, text = FILES[name]
    (tmp_path / name).write_text(text)
    (data := Graph(tmp_path / name, weights=column)).setup()
    names = np.array(data.assets.nodes.to_pylist())[data.assets.pairs.T]
    assert dict(zip(("".join(sorted(pair)) for pair in names), data.assets.weights, strict=True)) == {
        "12": 2.5,
        "23": 4,
        "14": 2,
    }


def test_weights_that_cannot_be_had_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("source,target,w\n1,2,1\n2,3,-1\n")
    (tmp_path / "a.sif").write_text("1 pp 2\n")
    sparse.save_npz(tmp_path / "a.npz", sparse.coo_array(([1, np.nan], ([0, 1], [1, 2])), shape=(3, 3)))
    for name, column, said in (
        ("a.csv", "w", "line 3.*negative"),
        ("a.csv", "calls", "no column"),
        ("a.sif", "w", "tables and matrices"),
        ("a.npz", "value", "not finite"),
    ):
        with pytest.raises(oomkit.InputError, match=said):
            Graph(tmp_path / name, weights=column).setup()


RING = "".join(f"{n},{(n + 1) % 9},1,{n + 1}\n" for n in range(9))


@pytest.mark.parametrize("name", ["calls", "weight"])
def test_a_label_of_0_marks_a_non_edge_beside_the_weights(tmp_path, name):
    (tmp_path / "a.csv").write_text(f"source,target,label,{name}\n{RING}0,4,0,7\n")
    (data := Graph(tmp_path / "a.csv", weights=name)).setup()
    assert sorted(data.assets.weights) == list(range(1, 10))


def test_held_out_files_are_read_with_their_weights_too(tmp_path):
    files = {"train": RING, "val": "0,2,1,50\n0,3,1,0\n", "test": "0,4,1,2\n0,5,1,0\n"}
    for split, rows in files.items():
        (tmp_path / f"{split}.csv").write_text(f"source,target,day,calls\n{rows}")
    (data := Graph(*(tmp_path / f"{split}.csv" for split in files), weights="calls")).setup()
    assert sorted(data.assets.weights) == [*range(1, 10), 50] and data.splits["test"].is_edge.sum() == 1


@pytest.mark.slow
def test_two_dimensions_make_a_picture_and_more_make_features(tmp_path):
    communities = np.repeat(np.arange(40), 50)
    graph = nx.planted_partition_graph(40, 50, p_in=0.12, p_out=0.002, seed=0)
    nx.write_edgelist(graph, edges := tmp_path / "edges.txt", data=False)
    accuracy = {}
    for dim in (2, 8, 16, 32):
        train(tmp_path / str(dim), CASE, "recipe=tuned", f"data.train={edges}", f"model.dim={dim}")
        vectors = oomkit.load(tmp_path / str(dim)).predict().to_pydict()
        points, truth = np.array(vectors["position"]), communities[np.array(vectors["node"], dtype=int)]
        is_known = np.arange(len(points)) % 2 == 0
        centres = np.stack([points[is_known & (truth == one)].mean(axis=0) for one in range(40)])
        guess = np.linalg.norm(points[~is_known, None] - centres, axis=2).argmin(axis=1)
        accuracy[dim] = np.mean(guess == truth[~is_known])
        figure("dimensions", "planted", str(dim), accuracy[dim])
    assert accuracy[16] > accuracy[2] + 0.2
