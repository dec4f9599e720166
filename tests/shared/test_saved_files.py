"""JSON as people save it, last columns that rows leave off, and one refusal for all that a file needs."""

import gzip
import json

import pytest
from helpers import train
from hypothesis import given
from hypothesis import strategies as st

from oomkit import InputError
from oomkit.data import Role, read_table
from oomkit.data.reader import ReadOptions
from recsys_dssm.io.files import LogReader

ROLES = [Role("user"), Role("item")]
RECORDS = [{"item": "007", "user": 8237827382738273827382}, {"user": "Åsa", "item": 1.50, "tags": ["x"]}]
ROWS = [["8237827382738273827382", "Åsa"], ["007", "1.5"]]


def columns_of(path, content, **settings):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(path, ROLES, **settings)
    return [table.ids(role.name).to_pylist() for role in ROLES]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS)),
        ("a.json", json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig")),
        ("a.json", json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16")),
        ("a.json.gz", gzip.compress(json.dumps(RECORDS).encode(), mtime=0)),
        ("a.txt", json.dumps(RECORDS, indent=1)),
        ("a.json", json.dumps({"version": 2, "data": RECORDS, "notes": ["a"]})),
        ("a.json", json.dumps({"schema": {"fields": [{"name": "user"}, {"name": "item"}]}, "data": RECORDS})),
        ("a.json", json.dumps({"links": [{"rel": "next", "href": "2"}], "result": {"rows": RECORDS}})),
        ("a.json", json.dumps({"status": "ok", "result": {"records": RECORDS}})),
        ("a.json", json.dumps({"rows": [{"row": record} for record in RECORDS]}, indent=4)),
        ("a.jsonl", "\n".join(json.dumps({"click": record}) for record in RECORDS)),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_records_read_alike_as_a_list_under_a_key_and_a_line_each(tmp_path, name, content):
    assert columns_of(tmp_path / name, content) == ROWS


@given(st.lists(st.tuples(*[st.text(st.characters(categories="LN"), min_size=1)] * 2), min_size=1), st.booleans())
def test_any_list_of_records_comes_back(tmp_path, pairs, is_nested):
    records = [{"user": user, "item": item} for user, item in pairs]
    content = json.dumps({"data": records} if is_nested else records)
    assert list(zip(*columns_of(tmp_path / "a.json", content), strict=True)) == pairs


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"train": RECORDS, "test": RECORDS}), 'several lists of records, under "train", "test"'),
        (json.dumps({"user": {"0": "a"}, "item": {"0": "b"}}), 'orient="records"'),
        (json.dumps([{"id": 1, "time": 2, "click": record} for record in RECORDS]), "flatten the records"),
        (json.dumps([["a", "b"]]), "not of records"),
        (json.dumps(RECORDS)[:-3], "no valid JSON"),
        (json.dumps([*RECORDS, {"user": "c"}]), "record 3: the item is empty"),
    ],
)
def test_other_json_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        columns_of(tmp_path / "a.json", content)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("noted", [set(), {7}, {0, 3, 30}, set(range(36)), set(range(0, 40, 2)), set(range(28))])
def test_rows_may_leave_off_an_unused_last_column(tmp_path, separator, noted):
    rows = [["user", "item", "note"], *([f"u{n}", f"i{n % 5}", "gift"][: 2 + (n in noted)] for n in range(40))]
    users, items = columns_of(tmp_path / "a.txt", "\n".join(map(separator.join, rows)))
    assert users == [f"u{n}" for n in range(40)] and items == [f"i{n % 5}" for n in range(40)]


@pytest.mark.parametrize(("title", "end"), [("Clicks of March,,\n", ""), ("", ",")])
def test_that_holds_below_a_title_and_with_a_separator_at_each_end(tmp_path, title, end):
    rows = ["user,item,note", *(f"u{n},i{n}" + ",gift" * (n % 7 == 3) for n in range(30))]
    users, _ = columns_of(tmp_path / "a.csv", title + "".join(f"{row}{end}\n" for row in rows))
    assert users == [f"u{n}" for n in range(30)]


def test_one_short_row_among_whole_ones_is_still_damage(tmp_path):
    rows = ["user,item,note", *(f"u{n},i{n},x" for n in range(20)), "i7,x"]
    with pytest.raises(InputError, match="line 22"):
        columns_of(tmp_path / "a.csv", "\n".join(rows))


@pytest.mark.parametrize(
    ("header", "usual", "odd"),
    [
        ("user,item,note", "u{0},i{0},web", "i{0},web"),
        ("user,item,time", "{0},{0},17000000{0:02}", "{0},17000000{0:02}"),
        ("user,item,note", "u{0},i{0}", "Smith, John,i{0}"),
        ("u0,i0,gift", "u{0},i{0}", "u{0},i{0},gift"),
    ],
)
def test_rows_whose_cells_have_moved_and_a_first_row_of_data_are_not_taken_for_that(tmp_path, header, usual, odd):
    rows = [header, *((usual if n % 4 else odd).format(n) for n in range(1, 40))]
    with pytest.raises(InputError, match="cells of the"):
        columns_of(tmp_path / "a.csv", "\n".join(rows), columns=[0, 1])


def test_one_record_is_not_taken_for_the_list_that_it_holds(tmp_path):
    record = {"user": "a", "item": "b", "tags": [{"name": "x", "weight": 1}]}
    assert columns_of(tmp_path / "a.json", json.dumps(record)) == [["a"], ["b"]]
    both = json.dumps(record | {"data": RECORDS})
    with pytest.raises(InputError, match='one record, or hold records under "data"'):
        columns_of(tmp_path / "a.json", both)
    assert columns_of(tmp_path / "a.jsonl", both) == [["a"], ["b"]]


@pytest.mark.parametrize("full", ["u3,85123A,gift", "guest,3,gift", "7,B-2,late delivery"])
def test_a_full_row_may_have_ids_of_another_kind(tmp_path, full):
    rows = [f"u{n},{n % 9}" if n % 10 != 3 else full for n in range(50)]
    users, items = columns_of(tmp_path / "a.csv", "\n".join(["user,item,note", *rows]))
    assert (len(users), users[3], items[3]) == (50, *full.split(",")[:2])


def test_a_shops_file_is_refused_once_with_all_that_it_needs(tmp_path):
    rows = ["InvoiceNo,StockCode,Description,InvoiceDate,CustomerID"]
    for n in range(300):
        customer = "" if n % 17 == 5 else 12_000 + n % 20
        rows.append(f"{n // 3},A{n * n % 31},£ gift,{1 + n % 12:02}/{1 + n % 5:02}/2011 08:26,{customer}")
    (path := tmp_path / "shop.csv").write_bytes("\n".join(rows).encode("cp1252"))
    with pytest.raises(InputError) as refusal:
        LogReader(ReadOptions(), strict=True, takes_times=True)(path)
    for key in ("data.encoding=", "data.columns=", "data.skip_bad=true", "data.time_format=%d/%m/%Y"):
        assert key in str(refusal.value)
    settings = "data.encoding=cp1252", "data.columns=[CustomerID,StockCode]", "data.skip_bad=true"
    result = train(
        tmp_path / "run", f"data.train={path}", *settings, "data.time_format=%d/%m/%Y", "trainer.max_steps=1"
    )
    assert result["data"]["users"] == 20


@pytest.mark.parametrize(("is_damaged", "needed"), [(False, 2), (True, 3)])
def test_a_refusal_names_the_choices_that_only_the_owner_can_make_and_no_others(tmp_path, is_damaged, needed):
    rows = [
        "user,item,event,rating",
        *(f"u{n % 9},i{n % 7},{'view' if n % 3 else 'buy'},{n % 5 + 1}" for n in range(60)),
    ]
    (path := tmp_path / "log.csv").write_text("\n".join(rows + ["u1,,buy,3"] * is_damaged))
    with pytest.raises(InputError) as refusal:
        LogReader(ReadOptions(), strict=True)(path)
    named = [key for key in ("events", "min_rating", "skip_bad", "columns") if f"data.{key}" in str(refusal.value)]
    assert named == ["events", "min_rating", "skip_bad"][:needed]
