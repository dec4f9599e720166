"""Sequences as the UCR and UEA archives, Weka and pandas write them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster_lstm.io.arrays import from_arrays
from cluster_lstm.io.files import read_series
from cluster_lstm.io.series import Known
from oomkit import InputError
from oomkit.data.reader import ReadOptions

X, Y = np.arange(6 * 12).reshape(6, 12) / 4 + 0.125, list("121212")
STEPS = [f"X{n}" for n in range(1, 13)]


def rows(form, mark=","):
    return "".join(
        form.format(n=n, y=y, x=mark.join(map(str, x))) + "\n" for n, (x, y) in enumerate(zip(X, Y, strict=True))
    )


def read(path, text, reading=None, layout=None, **known):
    path.write_text(text)
    return read_series(path, reading or ReadOptions(layout=layout), Known(**known))


ARFF = "% made up\n@relation t\n" + "".join(f"@attribute {name} numeric\n" for name in STEPS)
ALPHABETICAL = sorted(range(12), key=STEPS.__getitem__)
FORMS = {
    "A_TRAIN.tsv": rows("{y}\t{x}", "\t"),
    "A_TRAIN.txt": rows("   {y}.0000000e+00  {x}", "  "),
    "a.arff": ARFF + "@attribute target {1,2}\n@data\n" + rows("{x},{y}"),
    "named.csv": f"id,{','.join(STEPS)},y\n" + rows("s{n},{x},{y}"),
    "lags.csv": ",".join(f"t-{n}" for n in range(12, 0, -1)) + ",y\n" + rows("{x},{y}"),
    "last.csv": rows("{x},{y}.0"),
    "pandas.csv": f",{','.join(map(str, range(12)))},label\n" + rows("{n},{x},{y}"),
    "sorted.csv": f"{','.join(sorted(STEPS))},class\n"
    + "".join(f"{','.join(map(str, x[ALPHABETICAL]))},{y}\n" for x, y in zip(X, Y, strict=True)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_sequence_a_row_is_read_as_steps_and_never_as_features(tmp_path, name):
    series = read(tmp_path / name, FORMS[name], layout="wide" if name.endswith(".csv") else None)
    assert np.array_equal(series.padded(np.arange(6))[..., 0], X)
    assert series.labels.to_pylist() == Y
    if name.endswith(".csv"):
        with pytest.raises(InputError, match=r"data\.layout"):
            read(tmp_path / name, FORMS[name])


@pytest.mark.parametrize("text", [rows("{x}"), rows("{x},{y}")])
def test_predict_reads_a_wide_table_with_or_without_its_labels(tmp_path, text):
    wide = read(tmp_path / "a.csv", FORMS["last.csv"], layout="wide").wide
    assert np.array_equal(
        read(tmp_path / "b.csv", text, ReadOptions(prefix="", is_predicting=True), wide=wide).values.reshape(6, 12), X
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "a1,a2,b1,b2,y\n1,2,3,4,why?\n"),
        ("a.ts", "@classLabel true why?\n@data\n1,2:3,4:why?\n"),
        (
            "a.arff",
            "@relation t\n@attribute r relational\n@attribute t1 numeric\n@attribute t2 numeric\n@end r\n"
            "@attribute c {why?,b}\n@data\n'1,2\\n3,4',why?\n",
        ),
    ],
)
def test_several_features_and_any_label(tmp_path, name, text):
    series = read(tmp_path / name, text, layout="wide")
    assert (series.values.tolist(), series.labels.to_pylist()) == ([[1, 3], [2, 4]], ["why?"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ts", "@classLabel true a\n@data\n?,1,?,3,?:a\n"),
        ("A_TEST.tsv", "1\tNaN\t1\tNaN\t3\tNaN\n"),
        ("long.csv", "id,label,v\ns,a,\ns,a,1\ns,a,NA\ns,a,3\n"),
    ],
)
def test_gaps_are_refused_or_interpolated_and_padding_is_dropped(tmp_path, name, text):
    with pytest.raises(InputError, match=r"data\.missing=interpolate"):
        read(tmp_path / name, text)
    assert read(tmp_path / name, text, missing="interpolate").values.ravel().tolist() == [1, 1, 2, 3]


@given(st.lists(st.booleans(), min_size=1, max_size=10))
def test_interpolation_restores_a_line_and_does_not_cross_sequences(gaps):
    whole = np.arange(2 * (len(gaps) + 2), dtype=float).reshape(2, -1) * [[1], [-5]]
    x = np.where([False, *gaps, False], np.nan, whole)
    assert np.allclose(from_arrays({"x": x}, "x", "interpolate").values.ravel(), whole.ravel())


def test_a_column_that_is_no_step_and_a_label_that_could_be_at_either_end_are_refused(tmp_path):
    with pytest.raises(InputError, match='"age"'):
        read(tmp_path / "a.csv", f"age,{','.join(STEPS)},y\n" + rows("3{n},{x},{y}"), layout="wide")
    with pytest.raises(InputError, match=r"data\.columns"):
        read(tmp_path / "a.csv", rows("{y},{x},{y}"), layout="wide")
    with pytest.raises(InputError, match="may hold ids"):
        read(tmp_path / "a.csv", rows("100{n},{x},{y}"), layout="wide")


def long_table(header, cells):
    steps = [(s, t) for s in range(3) for t in (2, 0, 3, 1)]
    return f"sequence,label,{header}\n" + "".join(f"s{s},{s % 2},{cells(s, t)}\n" for s, t in steps)


@pytest.mark.parametrize(("header", "features"), [("acc,acc", ["acc", "acc#2"]), ("X,x", ["X", "x"])])
def test_columns_of_one_name_stay_apart(tmp_path, header, features):
    series = read(tmp_path / "a.csv", long_table(f"time,{header}", lambda s, t: f"{t},{t},{-t}"))
    assert (series.features, series.values[:4].T.tolist()) == (features, [[0, 1, 2, 3], [0, -1, -2, -3]])


def test_a_column_is_the_time_only_if_its_name_and_its_values_agree(tmp_path):
    text = long_table("T,P", lambda s, t: f"{20 + (t + s) ** 2 / 10},{t}")
    with pytest.raises(InputError, match=r'"T" is named like a time.*data\.columns=\[sequence,label\]'):
        read(tmp_path / "a.csv", text)
    assert read(tmp_path / "a.csv", text, ReadOptions(["sequence", "label"])).features == ["T", "P"]

    text = long_table("time_s,P", lambda s, t: f"{1_700_000_000 + t},{t}")
    with pytest.raises(InputError, match=r"data\.columns=\[sequence,label,time_s\]"):
        read(tmp_path / "a.csv", text)
    series = read(tmp_path / "a.csv", text, ReadOptions(["sequence", "label", "time_s"]))
    again = read(
        tmp_path / "a.csv", text, ReadOptions(prefix="", is_predicting=True), features=series.features, time=series.time
    )
    assert series.values.ravel().tolist() == again.values.ravel().tolist() == [0, 1, 2, 3] * 3


def test_a_row_a_value_is_refused_with_its_layout_and_then_read(tmp_path):
    text = long_table("step,dim_id,value", lambda s, t: f"{t // 2},{t % 2},{10 * s + t}")
    with pytest.raises(InputError, match=r"dim_id.*data\.layout=melted\.$"):
        read(tmp_path / "a.csv", text)
    series = read(tmp_path / "a.csv", text, layout="melted")
    assert series.padded(np.array([1])).tolist() == [[[10, 11], [12, 13]]]


MONTHS = [f"{month}-{year}" for year in (21, 22) for month in ("Jan", "Feb", "Mar", "Apr", "May", "Jun")]


@pytest.mark.parametrize("names", [MONTHS, [f"Q{n % 4 + 1} {2020 + n // 4}" for n in range(12)]])
def test_months_and_quarters_are_steps_and_must_run_forwards(tmp_path, names):
    series = read(tmp_path / "a.csv", f"{','.join(names)},y\n" + rows("{x},{y}"), layout="wide")
    assert np.array_equal(series.padded(np.arange(6)), X[..., None])
    for backwards in (names[::-1], STEPS[::-1]):
        with pytest.raises(InputError, match="backwards"):
            read(tmp_path / "a.csv", f"{','.join(backwards)},y\n" + rows("{x},{y}"), layout="wide")


def test_channels_before_steps_are_refused_until_they_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=(x := X.reshape(3, 2, 12)), y=[0, 1, 0])
    with pytest.raises(InputError, match=r"data\.layout=channels_first"):
        read_series(tmp_path / "a.npz", ReadOptions(), Known())
    series = read_series(tmp_path / "a.npz", ReadOptions(layout="channels_first"), Known())
    assert np.array_equal(series.padded(np.arange(3)), x.swapaxes(1, 2))


def test_arff_is_read_with_its_quotes_accents_sparse_rows_and_weights(tmp_path):
    header = "@RELATION t\n@attribute 'first step' real\n@attribute b numeric % mm\n@attribute note string\n"
    header += "@attribute c {kühl, 'sit down', \"it's\"}\n@data\n"
    data = "1,2,x,kühl\n3, 4, 'a, b', 'sit down', {2}\n{1 5}\n{0 6, 3 'it\\'s'}\n"
    series = read(tmp_path / "a.arff", header + data)
    assert series.values.ravel().tolist() == [1, 2, 3, 4, 0, 5, 6, 0]
    assert series.labels.to_pylist() == ["kühl", "sit down", "kühl", "it's"]


def test_times_of_day_may_pass_midnight(tmp_path):
    text = "id,label,time,x\n" + "".join(f"{s},a,{(22 + t) % 24}:00,{t}\n" for t in range(4) for s in "pq")
    assert read(tmp_path / "a.csv", text).values.ravel().tolist() == [0, 1, 2, 3] * 2


def test_a_copy_of_the_label_is_refused_until_it_is_ignored(tmp_path):
    text = "id,label,label_id,x\n" + "".join(f"{n // 2},{'ab'[n // 6]},{n // 6},{n}\n" for n in range(12))
    with pytest.raises(InputError, match=r"copy of the label.*data\.ignore=\[label_id\]"):
        read(tmp_path / "a.csv", text)
    assert read(tmp_path / "a.csv", text, ReadOptions(ignore=["label_id"])).features == ["x"]
    text = f"age,{','.join(STEPS)},y\n" + rows("3{n},{x},{y}")
    assert read(tmp_path / "a.csv", text, ReadOptions(layout="wide", ignore=["age"])).lengths.tolist() == [12] * 6


@pytest.mark.parametrize(
    ("text", "reading", "cause"),
    [
        ("s,a,0,1\ns,a,1,2\n", ReadOptions(header=False), r"has no header.*data\.columns"),
        ("1,2\n3,4\n", ReadOptions([0, 1], layout="wide"), "no column of steps"),
        ("y\n1\n2\n", ReadOptions(layout="wide", ignore=["y"]), "no column of steps"),
    ],
)
def test_settings_that_leave_a_table_unreadable_are_refused(tmp_path, text, reading, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.csv", text, reading)
