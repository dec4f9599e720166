import csv
import gzip
import io
import json
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import damaged, damages, matrix
from hypothesis import given
from hypothesis import strategies as st

from oomkit import InputError
from oomkit.data import Role, read_table, text
from oomkit.data.writer import vector_column, write_blocks

ROLES = [Role("user"), Role("item"), Role("score", optional=True)]
ROWS = [("007", "null", 0.5), ("7", "na", 1.25), ("8237827382738273827382", "Ёж", -3.0)]
CLEAN = "user,item,score\n" + "".join(f"{user},{item},{score}\n" for user, item, score in ROWS)
BODY = CLEAN.partition("\n")[2]


def read(tmp_path, content, name="table.csv", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, ROLES, **options)


def rows_of(table):
    columns = table.ids("user").to_pylist(), table.ids("item").to_pylist(), table.numbers("score", "").tolist()
    return list(zip(*columns, strict=True))


SAVED = {
    "clean": CLEAN,
    "no header": BODY,
    "bom and crlf": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Export of 2026-01-05\n\n" + CLEAN,
    "title padded by a spreadsheet": "Clicks,,\n,,\n" + CLEAN,
    "title with as many commas as a row": "Clicks, March 2026, draft\n" + CLEAN,
    "comments": "# made by hand\n# user, item, score\n" + BODY + "# one, two, three\n# end\n",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n  \n",
    "stray spaces and case": " User_ID , ITEM ,Score\n" + BODY.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "quoted after a space": CLEAN.replace(",null", ', "null"'),
    "no last newline": CLEAN.rstrip(),
    "other order and an index": ",score,item,user\n"
    + "".join(f"{n},{s},{i},{u}\n" for n, (u, i, s) in enumerate(ROWS)),
    "json lines": '{"user": "007", "item": "null", "score": 0.5}\n{"user": 7, "item": "na", "score": 1.25}\n'
    '{"item": "Ёж", "user": 8237827382738273827382, "score": -3}\n',
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    assert rows_of(read(tmp_path, SAVED[form])) == ROWS


def test_parquet_keeps_ids_that_pandas_made_floats(tmp_path):
    pq.write_table(pa.table({"user": [1e10, 2.0], "item": ["a", "b"]}), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet", ROLES).ids("user").to_pylist() == ["10000000000", "2"]


def test_bare_quotes_in_tab_separated_text_are_characters(tmp_path):
    table = read(tmp_path, 'user\titem\n"Yes," he said\tA "b\n"open\tclosed"\n', "t.tsv")
    assert table.ids("user").to_pylist() == ['"Yes," he said', '"open']


def test_a_list_of_known_ids_is_not_split_at_its_spaces(tmp_path):
    (tmp_path / "users.txt").write_text("John Smith\nMary Jones\n")
    table = read_table(tmp_path / "users.txt", ROLES[:1], known=pa.array(["Mary Jones"]))
    assert table.ids("user").to_pylist() == ["John Smith", "Mary Jones"]


@pytest.mark.parametrize("rest", ["0,5", "{'weight': 1, 'colour': 2}"])
def test_a_comma_in_a_late_column_does_not_split_a_blank_separated_file(tmp_path, rest):
    assert read(tmp_path, f"1 2 {rest}\n3 4 {rest}\n", "edges.txt").ids("item").to_pylist() == ["2", "4"]
    assert read(tmp_path, "Ann Lee,Red Hat\nBo Li,Tin Cup\n", "names.txt").ids("item")[0].as_py() == "Red Hat"


def test_a_list_of_sentences_is_not_split_at_its_commas(tmp_path):
    (tmp_path / "texts.txt").write_text("Hello, cat\nYes, a dog\n")
    table = read_table(tmp_path / "texts.txt", [Role("text", prose=True)])
    assert table.ids("text").to_pylist() == ["Hello, cat", "Yes, a dog"]


@pytest.mark.parametrize("content", ["text,other\nA cat,The dog\nNo,Yes\n", "A cat;The dog\nNo;Yes\nOh, no;Ah\n"])
def test_sentences_in_two_columns_are_split_whatever_the_extension(tmp_path, content):
    (tmp_path / "texts.txt").write_text(content)
    table = read_table(tmp_path / "texts.txt", [Role("text", prose=True), Role("other", optional=True)])
    assert table.ids("other").to_pylist()[:2] == ["The dog", "Yes"]


@pytest.mark.parametrize(
    ("first", "second", "rows"),
    [
        ("Person A,Person B", "Ann,Bo", 2),
        ("gene2,gene1", "Ann,Bo", 2),
        ("gene1,gene2", "gene3,Bo", 3),
        ("BRCA1,BRCA2", "Ann,Bo", 3),
    ],
)
def test_two_numbered_names_are_a_header_unless_the_data_looks_the_same(tmp_path, first, second, rows):
    assert len(read(tmp_path, f"{first}\n{second}\nCy,Ann\n")) == rows


def test_an_id_may_start_with_a_hash(tmp_path):
    assert read(tmp_path, "#python,1\n#rust,2\n").ids("user").to_pylist() == ["#python", "#rust"]


def test_a_code_page_is_read_once_it_is_named(tmp_path):
    assert rows_of(read(tmp_path, CLEAN.encode("cp1251"), encoding="cp1251")) == ROWS
    assert rows_of(read(tmp_path, CLEAN, encoding="cp1251")) == ROWS  # another file of that run, in UTF-8


@pytest.mark.parametrize("start", ["", "a"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_unicode_overrules_a_code_page_wherever_the_first_mebibyte_ends(tmp_path, encoding, start):
    content = start + "кошка сидит дома\n" * 40_000
    (tmp_path / "long").write_text(content, encoding)
    assert set("".join(text.text_blocks(tmp_path / "long", "cp1251"))) == set(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1251"), r"line 4.*data\.encoding"),
        (CLEAN.encode("utf-16-le"), "UTF-16 without a BOM"),
        (CLEAN + "a,b,1,extra\n", "line 5.*3 cells"),
        ('user,item,score\n"two\nlines",a,1\n\nb,c,high\n', 'line 5: the score is "high"'),
        (CLEAN + '"open,b,1\nc,d,2\n', "line 5.*quote"),
        (CLEAN + ",b,1\n", "line 5: the user is empty"),
        ("user;item;score\na;b;1,234\nc;d;7\n", "line 2.*decimals or thousands"),
        (CLEAN + CLEAN, "line 5: the header appears again"),
        (CLEAN + "Total,,-1.25\n", "line 5.*row of totals"),
        ("when,who,what,price\n1,2,3,4\n", r"data\.columns"),
        ("17\n" + BODY, "line 1.*3 cells"),
        ('"user" "item"\n"1" "a" "b"\n"2" "c" "d"\n', "line 1.*3 cells"),
        ('{"user": 1, "item": ["a", "b"]}\n', "line 1: the item is a list"),
        ("user,item\n", "no rows"),
        ("", "no rows"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged gzip"),
        ('{"user": 1, "item": 2}\n{"user": \n', "line 2: not a JSON object"),
    ],
)
def test_a_bad_or_ambiguous_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        rows_of(read(tmp_path, content))


@pytest.mark.parametrize(
    ("letter", "count"), matrix([("a", 2**25), ("a", 17 * 2**20), ("a", 2**24 + 1), ("я", 2**23 + 1)], ("я", 2**23 + 1))
)
def test_a_line_past_the_limit_is_refused_wherever_it_starts(tmp_path, letter, count):
    with pytest.raises(InputError, match="line 3: longer than 16 MiB"):
        read(tmp_path, gzip.compress(f"a,b\nc,d\n{letter * count}\ne,f\n".encode(), 1))


def test_a_line_at_the_limit_is_read(tmp_path):
    (tmp_path / "long").write_bytes(b"a" * text.MAX_LINE + b"\r\nb")
    assert [len(line) for _, line in text.text_lines(tmp_path / "long")] == [text.MAX_LINE, 1]


def test_one_json_row_with_very_many_names_is_refused(tmp_path):
    odd = ", ".join(f'"{number}": 1' for number in range(5000))
    with pytest.raises(InputError, match="5,002 different names"):
        read(tmp_path, ('{"user": 1, "item": 2}\n' * 2000 + f"{{{odd}}}").encode())


cell = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n",;'), min_size=1, max_size=12)


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=8), st.sampled_from(",;"))
def test_what_the_csv_module_writes_is_read_back(tmp_path, rows, separator):
    rows = [(f"<{user}>", f"<{item}>") for user, item in rows]
    csv.writer(content := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL).writerows(
        [("user", "item"), *rows]
    )
    table = read(tmp_path, content.getvalue())
    assert list(zip(table.ids("user").to_pylist(), table.ids("item").to_pylist(), strict=True)) == rows


@given(st.sampled_from(list(SAVED.values())), damages)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, content, damage):
    content = content if isinstance(content, bytes) else content.encode()
    try:
        table = read(tmp_path, damaged(content, damage))
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert all(len(column) == len(table) > 0 for column in table.columns.values())


def test_only_csv_defuses_formulas_and_spreads_vectors(tmp_path):
    texts = ["=1+1", "@cmd", "-x", "-1", "007", 'a,"b"\nc']
    table = pa.table({"id": texts, "vector": vector_column(np.ones((6, 2), dtype=np.float32))})
    for name in ("o.csv", "o.jsonl", "o.parquet"):
        assert write_blocks([table[:2], table[2:]], tmp_path / name) == 6
    with (tmp_path / "o.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "x0", "x1"]
    assert [row[0] for row in rows] == ["'=1+1", "'@cmd", "'-x", "-1", "007", 'a,"b"\nc']
    assert [json.loads(line) for line in (tmp_path / "o.jsonl").read_text().splitlines()] == table.to_pylist()
    assert pq.read_table(tmp_path / "o.parquet").to_pylist() == table.to_pylist()


MOMENTS = [
    datetime(2021, month, day, hour, 5, 9) for month, day, hour in [(3, 2, 0), (1, 25, 12), (2, 3, 23), (1, 25, 9)]
]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %H:%M:%S.%f +0100",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%d/%b/%Y:%H:%M:%S -0700",
        "%B %d, %Y %I:%M:%S %p",
    ],
)
def test_times_in_the_usual_spellings_keep_their_distances(pattern):
    times = read_table([moment.strftime(pattern) for moment in MOMENTS], [Role("time")]).times("time")
    seconds = np.array([(moment - MOMENTS[1]).total_seconds() for moment in MOMENTS])
    assert (times - times[1]) / (times[0] - times[1]) == pytest.approx(seconds / seconds[0])


def test_day_against_month_is_asked_only_where_it_changes_the_order():
    def order(dates, **settings):
        return read_table(dates, [Role("time")], **settings).times("time").argsort().tolist()

    assert order(["03/01/2021", "01/01/2021", "02/01/2021"]) == [1, 2, 0]
    with pytest.raises(InputError, match=r"data\.time_format=%d/%m/%Y.*data\.time_format=%m/%d/%Y"):
        order(dates := ["01/02/2021 10:00", "02/01/2021 10:00"])
    assert order(dates, time_format="%d/%m/%Y") == [1, 0]
    assert order(dates, time_format="%m/%d/%Y %H:%M") == [0, 1]
    assert order(["2021020110", "2021010210"], time_format="%Y%d%m%H") == [0, 1]
    assert order(["2021-01-01 00:30 +02:00", "2020-12-31 23:00 -00:30", "2020-12-31 23:15 +00:00"]) == [0, 2, 1]


def test_points_that_may_mark_thousands_are_refused_and_decimals_are_not():
    def numbers(*cells, **settings):
        return read_table(cells, [Role("x")], **settings).numbers("x", "").tolist()

    with pytest.raises(InputError, match="thousands"):
        numbers("950", "1.200")
    assert numbers("950", "1.200", sanity_checks=False) == [950, 1.2]
    assert numbers("950", "1.200", "0.125") == [950, 1.2, 0.125]
    assert numbers("2", "1.125") == [2, 1.125]


@pytest.mark.parametrize(
    ("content", "columns", "items"),
    [
        ("a\tb\nc\td\tsource\tlicence\ne\tf\n", [0, 1], "bdf"),
        ("a\tb\tnote\nc\td\ne\tf\tnote\n", [0, 1], "bdf"),
        ("1 2\n3 4 0.5\n5 6\n", [0, 1], "246"),
        ("user,item,score,note\na,b,1,so so\nc,d,1,good, very good\ne,f,2,not bad\n", None, "bdf"),
        ("a\tb\nc\td\te\nf\tg\n", None, None),
        ("Ann Rome\nBo New York\nCy Oslo\n", [0, 1], None),
        ("user,item,score,time\na,b,4,9\nc,d,4,5,9\ne,f,3,9\n", None, None),
    ],
)
def test_a_row_of_another_width_is_read_only_if_the_used_cells_cannot_have_moved(tmp_path, content, columns, items):
    if items:
        assert read(tmp_path, content, "t.txt", columns=columns).ids("item").to_pylist() == list(items)
    else:
        with pytest.raises(InputError, match="cells of the other rows"):
            read(tmp_path, content, "t.txt", columns=columns)


def test_every_column_is_named_as_used_or_unused(tmp_path, notes):
    others = {name: [1] for name in "abcdefg"}
    pq.write_table(pa.table({"item": ["i"], **others, "tags": [["x"]], "user": ["u"]}), tmp_path / "t.parquet")
    read_table(tmp_path / "t.parquet", ROLES)
    assert notes[-1].endswith('user = "user", item = "item"; not used: "a", "b", "c", "d", "e", "f", "g", "tags".')
    assert list(read(tmp_path, "user,item,x,x,X\na,b,1,2,3\n").spare) == ["x", "x#2", "X"]


@pytest.mark.parametrize(
    ("dates", "pattern"), [(["12.2019", "01.2020"], "%m.%Y"), (["31012020", "01022020"], "%d%m%Y")]
)
def test_dates_that_look_like_numbers_are_not_ordered_as_numbers(dates, pattern):
    with pytest.raises(InputError, match=f"data.time_format={pattern}"):
        read_table(dates, [Role("time")]).times("time")
    assert read_table(dates, [Role("time")], time_format=pattern).times("time").argsort().tolist() == [0, 1]
