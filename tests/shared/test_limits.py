"""Small files that stand for huge or endless ones are refused before they are built."""

import gzip
import zipfile

import pytest
from helpers import write_workbook

from latent_space.io.files import read_listing
from oomkit import InputError
from oomkit.data.reader import ReadOptions
from oomkit.runs.folder import RunFolder

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.net", "*Vertices 20000000\n*Edges\n1 2\n", "declares 20,000,000 nodes"),
        ("a.col", "p edge 20000000 1\ne 1 2\n", "declares 20,000,000 nodes"),
        ("a.gml", "graph [ " + "a [ " * 5000 + "]" * 5001, "nested"),
        ("a.graphml", "<graphml>" + '<graph><node id="a">' * 5000, "nested"),
    ],
    ids=["pajek", "dimacs", "gml", "graphml"],
)
def test_a_graph_that_declares_too_much_or_nests_too_deep(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_listing(tmp_path / name, ReadOptions())


def test_a_gzip_that_unpacks_to_a_thousand_times_its_size(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 2**18) * 8192)
    with pytest.raises(InputError, match="over 200 times its size"):
        read_listing(tmp_path / "a.csv.gz", ReadOptions())


@pytest.mark.parametrize("far", ["<v>1</v></c>", None])
def test_a_workbook_with_a_far_cell_unless_that_is_empty(tmp_path, far):
    write_workbook(tmp_path / "near.xlsx", {"S": [(1, 2), (2, 3)]})
    row = f'<row r="1048576"><c r="Z1048576" s="0"{f">{far}" if far else "/>"}</row></sheetData>'
    with zipfile.ZipFile(tmp_path / "near.xlsx") as near, zipfile.ZipFile(tmp_path / "far.xlsx", "w") as book:
        for name in near.namelist():
            book.writestr(name, near.read(name).replace(b"</sheetData>", row.encode()))
    if far:
        with pytest.raises(InputError, match="spans 1,048,576 rows and 26 columns"):
            read_listing(tmp_path / "far.xlsx", ReadOptions())
    else:
        assert read_listing(tmp_path / "far.xlsx", ReadOptions()).pairs.shape == (2, 2)


def test_an_opendocument_sheet_that_repeats_a_cell_without_end(tmp_path):
    cell = '<table:table-cell table:number-columns-repeated="1000" office:value-type="float" office:value="1"/>'
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr("content.xml", f'<table:table-row table:number-rows-repeated="90000">{cell}</table:table-row>')
    with pytest.raises(InputError, match="spans 90,000 rows and 1,000 columns"):
        read_listing(tmp_path / "a.ods", ReadOptions())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIASES, "aliases"),
        pytest.param("a: " + "[" * 900 + "]" * 900, "nested", marks=pytest.mark.slow),
        ("a: &a [*a]", "contains itself"),
    ],
    ids=["aliases", "deep", "circular"],
)
def test_a_stored_config_without_end(tmp_path, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        RunFolder(tmp_path).config()
