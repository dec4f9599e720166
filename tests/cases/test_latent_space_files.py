"""networkx writes the formats that it knows. The others follow Cytoscape's, Pajek's and KONECT's manuals."""

import networkx as nx
import pytest
from helpers import damaged, damages, matrix
from hypothesis import given
from hypothesis import strategies as st

from latent_space.io.files import read_listing
from latent_space.io.tables import WeightColumn
from oomkit import InputError
from oomkit.data.reader import ReadOptions

RING = [(n, n % 12 + 1) for n in range(1, 13)]


def read(path, text=None, **settings):
    if text is not None:
        path.write_text(text)
    names, pairs, *_ = read_listing(path, ReadOptions(**settings))
    return set(names.to_pylist()), {frozenset(names.take(pair).to_pylist()) for pair in pairs.T}


def edges(*pairs):
    return {frozenset(map(str, pair)) for pair in pairs}


WRITERS = {"gml": nx.write_gml, "graphml": nx.write_graphml, "gexf": nx.write_gexf, "net": nx.write_pajek}
WRITERS["adjlist"] = nx.write_adjlist


@pytest.mark.parametrize("suffix", matrix(WRITERS, "gexf"))
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=12), st.booleans())
def test_what_networkx_writes_is_read_back_with_its_isolated_nodes(tmp_path, suffix, pairs, directed):
    graph = (nx.DiGraph if directed else nx.Graph)([(f"ё{a}", f"ё{b}") for a, b in pairs])
    graph.add_node("alone")
    WRITERS[suffix](graph, tmp_path / f"g.{suffix}")
    assert read(tmp_path / f"g.{suffix}") == (set(graph), edges(*graph.edges))


@pytest.mark.parametrize("suffix", matrix(WRITERS, "net"))
@given(damages)
def test_a_damaged_graph_file_is_read_or_refused_and_never_crashes(tmp_path, suffix, damage):
    WRITERS[suffix](nx.path_graph("abc"), path := tmp_path / f"g.{suffix}")
    path.write_bytes(damaged(path.read_bytes(), damage))
    try:
        read(path)
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("name", "text", "nodes", "pairs"),
    [
        ("a.sif", "a pp b c\nd\n", "abcd", ["ab", "ac"]),
        ("a.sif", "a x\tbinds to\tb\n", ["a x", "b"], [("a x", "b")]),
        (
            "a.net",
            '*Vertices 4\n1 "a x"\n2 b\n*Arcs :1 "likes"\n1 2 1\n*Edgeslist\n3 1 2\n',
            ["a x", *"b34"],
            [("a x", "b"), ("3", "a x"), "3b"],
        ),
        ("a.net", '*vertices 3\n1 "x"\n2 "x"\n*Matrix\n0 1 0\n1 0 0\n0 1 0\n', "123", ["12", "23"]),
        (
            "a.gml",
            "graph [ node [ id 1 ] node [ id 2 ] edge [ source 1 target 2 ] edge [ source 2 target 1 ] ]",
            "12",
            ["12"],
        ),
        (
            "out.a",
            "% bip unweighted\n% 2 1 2\n1 1\n1 2\n",
            ["left:1", "right:1", "right:2"],
            [("left:1", "right:1"), ("left:1", "right:2")],
        ),
        ("a.txt", "1 2\t5\n2 3\t7\n", "123", ["12", "23"]),
        ("a.csv", ",0,1\n0,a,b\n", "ab", ["ab"]),
        ("out.a", "% sym unweighted\n1 2\n", "12", ["12"]),
        ("a.csv", "userId,movieId\n1,1\n", ["user:1", "item:1"], [("user:1", "item:1")]),
        ("a.csv", "source,target,label\na,b,1\nb,c,0\n", "ab", ["ab"]),
    ],
)
def test_a_format_is_read_as_its_manual_says(tmp_path, name, text, nodes, pairs):
    assert read(tmp_path / name, text) == (set(nodes), edges(*pairs))


@pytest.mark.parametrize(
    ("text", "setting", "settled"),
    [
        ("".join(f"n{a} likes n{b}\n" for a, b in RING), r"columns=\[0,2\]", {"columns": [0, 2]}),
        ("".join(f"e {a} {b}\n" for a, b in RING), r"columns=\[1,2\]", {"columns": [1, 2]}),
        ("".join(f"{1000 + a} {a} {b}\n" for a, b in RING), r"columns=\[1,2\]", {"columns": [1, 2]}),
        ("12 12\n" + "".join(f"{a} {b}\n" for a, b in RING), "data.header", {"header": True}),
        ("".join(f"{a} {b} {(a - 2) % 12 + 1}\n" for a, b in RING), "data.layout", {"layout": "adjacency"}),
        ("".join(f"{a} {b} 1\n" for a, b in RING) + "1 5 0\n", r"columns=\[0,1,2\]", {"columns": [0, 1, 2]}),
    ],
)
def test_what_only_looks_like_an_edge_list_is_refused_until_a_setting_settles_it(tmp_path, text, setting, settled):
    with pytest.raises(InputError, match=setting):
        read(tmp_path / "g.txt", text)
    assert read(tmp_path / "g.txt", text.replace("n", ""), **settled)[1] == edges(*RING)


@pytest.mark.parametrize(
    ("name", "text", "nodes", "pairs"),
    [
        ("out.a", "% sym positive\n% 2 3 3\n1 2\t1\t1300\n2 3\t1\t1400\n", "123", ["12", "23"]),
        ("out.a", "% sym dynamic\n2 1 -1 8\n1 2 +1 5\n2 3 -1 6\n2 3 +1 7\n3 4 +1 9\n", "234", ["23", "34"]),
        ("a.txt", "c a path\np edge 4 2\ne 1 2\ne 2 3\n", "1234", ["12", "23"]),
        ("a.net", "*Vertices 5 2\n*Matrix\n1 0 1\n0 1\n0\n", "12345", ["13", "15", "24"]),
        ("a.net", "My net\n\n*Vertices 3\n*Arcslist\n1 2 -3\n", "123", ["12", "13"]),
        ("a.paj", "*Network a\n*Vertices 2\n*Edges\n1 2\n*Partition p\n*Vertices 2\n0\n1\n", "12", ["12"]),
        (
            "a.xml",
            '<graphml><graph><node id="a"><data><node/></data><graph><node id="b"/><node id="c"/>'
            '<edge source="b" target="c"/></graph></node><edge source="a" target="b"/></graph></graphml>',
            "abc",
            ["ab", "bc"],
        ),
    ],
)
@pytest.mark.parametrize("layout", [None, "adjacency"])
def test_a_format_is_known_by_its_signature_and_read_to_its_specification(tmp_path, name, text, nodes, pairs, layout):
    assert read(tmp_path / name, text, layout=layout) == (set(nodes), edges(*pairs))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("*Vertices 3 1\n*Matrix\n0 1 0\n1 0 0\n", "makes it 1 × 2"),
        ("*Network a\n*Vertices 2\n*Edges\n1 2\n*Network b\n*Vertices 2\n", "second network"),
        ("p edge 2 1\ne 1 3\n", "DIMACS"),
        ("<graphml><graph><hyperedge/></graph></graphml>", "hyperedges"),
    ],
)
def test_a_graph_that_breaks_its_specification_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "g.txt", text)


def test_a_refusal_names_lists_only_for_a_file_that_reads_as_lists(tmp_path):
    with pytest.raises(InputError, match=r"data\.layout=adjacency"):
        read(tmp_path / "g.txt", "1 2 3 4\n2 3\n3 4\n4 5\n")
    with pytest.raises(InputError, match="cells") as refusal:
        read(tmp_path / "g.txt", text := "".join(f"e {a} {b}\n" for a, b in RING) + "end of the list\n")
    assert "layout" not in str(refusal.value)
    with pytest.raises(InputError, match="each id has one line"):
        read(tmp_path / "g.txt", text, layout="adjacency")


def test_a_hub_that_is_a_word_for_missing_is_refused_or_left_out(tmp_path):
    text = "source,target\n" + "".join(f"{a},{b}\n{a},\\N\n" for a, b in RING)
    with pytest.raises(InputError, match=r'"\\N".*data\.skip_bad=true'):
        read(tmp_path / "g.csv", text)
    assert read(tmp_path / "g.csv", skip_bad=True) == ({str(a) for a, _ in RING}, edges(*RING))
    assert "\\N" in read(tmp_path / "g.csv", sanity_checks=False)[0]


def test_a_further_file_without_a_header_may_lack_the_named_weights(tmp_path):
    (tmp_path / "g.txt").write_text("".join(f"{a} {b} 0.5\n" for a, b in RING))
    listing = read_listing(tmp_path / "g.txt", ReadOptions(), True, WeightColumn("strength", required=False))
    assert listing.pairs.shape == (2, 12)
    assert listing.weights is None


@pytest.mark.parametrize("form", ["", " 1", " 10", " 011 2"])
@pytest.mark.parametrize("graph", [nx.cycle_graph(9), nx.petersen_graph(), nx.gnm_random_graph(30, 25, seed=1)])
def test_metis_is_refused_as_a_table_or_as_lists_and_read_as_itself(tmp_path, graph, form):
    node_weights = {" 10": ["4"], " 011 2": ["4", "99"]}.get(form, [])
    edge_weight = " 77" if form in (" 1", " 011 2") else ""
    lines = [" ".join([*node_weights, *(f"{other + 1}{edge_weight}" for other in graph[node])]) for node in graph]
    (path := tmp_path / "a.graph").write_text("\n".join(["% mesh", f"{len(graph)} {len(graph.edges)}{form}", *lines]))
    for layout in (None, "adjacency"):
        with pytest.raises(InputError, match=r"data\.layout=metis"):
            read_listing(path, ReadOptions(layout=layout))
    listing = read_listing(path, ReadOptions(layout="metis"))
    assert len(listing.names) == len(graph)
    assert set(map(frozenset, listing.pairs.T.tolist())) == set(map(frozenset, graph.edges))
