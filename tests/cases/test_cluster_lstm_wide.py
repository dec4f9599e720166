"""Wide rows of several features a step, and tables that are refused with a way that works."""

from string import ascii_uppercase

import numpy as np
import pytest
from helpers import train

import oomkit
from cluster_lstm.io.files import read_series
from cluster_lstm.io.series import Known
from oomkit import InputError
from oomkit.data.reader import ReadOptions

WEEK = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
GERMAN_MONTHS = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"


def walks(steps, features, count=24):
    """[count, steps, features], smooth, with each feature at its own level."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=(count, steps, features)).cumsum(axis=1) + 9 * np.arange(features)).round(2)


def written(path, values, header=None, label_last=False):
    rows = [["label", *header]] if header else []
    rows += [["ab"[number % 2], *map(str, row.ravel())] for number, row in enumerate(values)]
    path.write_text("\n".join(",".join([*row[1:], row[0]] if label_last else row) for row in rows))
    return path


def read(path, **settings):
    return read_series(path, ReadOptions(**settings), Known())


@pytest.mark.parametrize(("features", "header"), [(2, None), (3, "v{}"), (6, None), (13, None), (2, "xy")])
def test_features_in_turn_are_refused_until_their_number_is_set(tmp_path, features, header):
    values = walks(12, features)
    names = header and ([*header] * 12 if header == "xy" else [header.format(n) for n in range(12 * features)])
    path = written(tmp_path / "a.csv", values, names)
    with pytest.raises(InputError, match=f"data.features_per_step={features}"):
        read(path, layout="wide")
    series = read(path, layout="wide", features_per_step=features)
    np.testing.assert_allclose(series.values.reshape(values.shape), values, rtol=1e-6)


@pytest.mark.parametrize("kind", ["walk", "noise", "wave"])
def test_one_series_a_row_needs_no_setting(tmp_path, kind):
    noise = np.random.default_rng(1).normal(size=(24, 24, 1)).round(2)
    values = {"walk": walks(24, 1), "noise": noise, "wave": (np.sin(np.arange(24) / 3)[:, None] + noise / 9).round(2)}
    assert read(written(tmp_path / "a.csv", values[kind]), layout="wide").values.shape == (24 * 24, 1)


@pytest.mark.parametrize(
    "names",
    [
        WEEK * 3,
        [f"{day}{week}" for week in (1, 2, 3) for day in ["Пн", "Вт", "Ср", "Чт", "Пт", "Сб", "Вс"]],
        [f"{day}.{week}" if week else day for week in range(3) for day in WEEK],
        [f"W{week} {day}" for week in (1, 2, 3) for day in WEEK],
        [f"{day}.{week}" if week else day for week in range(3) for day in ["Mo", "Di", "Mi", "Do", "Fr", "Sa", "So"]],
    ],
)
def test_weekdays_that_come_round_again_are_not_taken_for_features(tmp_path, names):
    values = walks(21, 1)
    path = written(tmp_path / "a.csv", values, names)
    with pytest.raises(InputError, match=r"data\.features_per_step=1"):
        read(path, layout="wide")
    np.testing.assert_allclose(read(path, layout="wide", features_per_step=1).values, values.reshape(-1, 1), rtol=1e-6)


@pytest.mark.parametrize(
    "names",
    [
        [f"KW{week} {day}" for week in range(1, 5) for day in ["Mo", "Di", "Mi", "Do", "Fr"]],
        [f"{day}_{week}" for week in range(1, 5) for day in ["lunes", "martes", "miércoles", "jueves"]],
        [f"W{week} {day}" for week in range(1, 5) for day in ["Mon", "Wed", "Fri"]],
        [f"{season} {year}" for year in range(2018, 2022) for season in ["Spring", "Summer", "Fall", "Winter"]],
        [f"{hour}{half}" for half in ("am", "pm") for hour in (12, *range(1, 12))],
        [f"{month} {year}" for year in (2020, 2021) for month in GERMAN_MONTHS.split()],
    ],
)
def test_nor_are_other_parts_of_a_calendar(tmp_path, names):
    values = walks(len(names), 1)
    path = written(tmp_path / "a.csv", values, names)
    with pytest.raises(InputError, match=r"data\.features_per_step=1\b"):
        read(path, layout="wide")
    np.testing.assert_allclose(read(path, layout="wide", features_per_step=1).values, values.reshape(-1, 1), rtol=1e-6)


@pytest.mark.parametrize("spread", [0, 9])
@pytest.mark.parametrize(
    "features", ["x y", "mood weight sadness support friends stress", "sun wind rain", " ".join("abcdefghijkl")]
)
def test_features_that_the_headers_name_need_no_setting(tmp_path, features, spread):
    features = features.split()
    values = (walks(5, len(features)) - (9 - spread) * np.arange(len(features))).round(2)
    path = written(tmp_path / "a.csv", values, [f"{name}_w{step}" for step in range(1, 6) for name in features])
    np.testing.assert_allclose(read(path, layout="wide").values.reshape(values.shape), values, rtol=1e-6)


@pytest.mark.parametrize(
    "names", [[f"V{n}" for n in range(2, 26)], [str(n) for n in range(2, 26)], ascii_uppercase[1:25]]
)
def test_features_in_turn_are_found_under_any_headers_that_name_no_times(tmp_path, names):
    with pytest.raises(InputError, match=r"data\.features_per_step=2"):
        read(written(tmp_path / "a.csv", walks(12, 2), list(names)), layout="wide")


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("header", ["ch{feature}_t{step}", "t{step}_f{feature}", "var{feature}(t-{lag})"])
def test_features_that_the_headers_number_are_read_by_that_number(tmp_path, header, in_blocks):
    values = walks(12, 3)
    names = np.array([[header.format(feature=f, step=t, lag=12 - t) for f in range(3)] for t in range(12)])
    cells, names = (values.transpose(0, 2, 1), names.T) if in_blocks else (values, names)
    path = written(tmp_path / "a.csv", cells, list(names.ravel()))
    with pytest.raises(InputError, match=r"data\.features_per_step=3"):
        read(path, layout="wide")
    series = read(path, layout="wide", features_per_step=3)
    np.testing.assert_allclose(series.values.reshape(values.shape), values, rtol=1e-6)


def test_features_in_turn_follow_the_numbers_of_their_headers(tmp_path):
    values = walks(6, 2)
    names = [f"v{n}" for n in range(12)]
    as_text = np.argsort(names)
    path = written(tmp_path / "a.csv", values.reshape(24, 12)[:, as_text], sorted(names))
    np.testing.assert_allclose(read(path, layout="wide", features_per_step=2).values, values.reshape(-1, 2), rtol=1e-6)


@pytest.mark.parametrize("header", ["{year}Q{quarter}", "day_{step}", "{step:02}:30"])
def test_headers_that_name_their_steps_are_believed_whatever_the_season(tmp_path, header):
    values = walks(24, 1) + 30 * (np.arange(24) % 2)[:, None]
    names = [header.format(year=2015 + step // 4, quarter=step % 4 + 1, step=step) for step in range(24)]
    assert read(written(tmp_path / "a.csv", values, names), layout="wide").values.shape == (24 * 24, 1)


def test_a_wide_table_of_few_values_is_told_its_layout(tmp_path):
    values = np.random.default_rng(0).integers(4, size=(40, 6))
    with pytest.raises(InputError, match=r"data\.layout=wide"):
        read(written(tmp_path / "a.csv", values, list("ABCDEF"), label_last=True))


@pytest.mark.parametrize("header", [None, "t{}", "V{}"])
def test_a_wide_table_whose_label_comes_last_is_told_its_layout(tmp_path, header):
    path = written(tmp_path / "a.csv", walks(10, 1), header and [header.format(n) for n in range(10)], label_last=True)
    with pytest.raises(InputError, match=r"data\.layout=wide"):
        read(path)
    assert read(path, layout="wide").labels.to_pylist()[:2] == ["a", "b"]


def test_the_number_of_features_holds_for_predict_evaluate_and_a_second_run(tmp_path):
    values = walks(8, 2, count=40)
    path = written(tmp_path / "a.csv", values)
    settings = f"data.train={path}", "trainer.max_steps=2"
    first = train(tmp_path / "run", "case=cluster_lstm", "data.layout=wide", "data.features_per_step=2", *settings)
    second = train(tmp_path / "next", f"init_from={tmp_path / 'run'}", *settings)
    scored = oomkit.evaluate(tmp_path / "run", path, prevent_leaks=False)
    assert {(result["data"]["steps"], result["data"]["features"]) for result in (first, second, scored)} == {(8, 2)}
    model = oomkit.load(tmp_path / "run")
    assert model.predict(path).equals(model.predict(values))


@pytest.mark.parametrize(
    ("row", "message"),
    [("{n},walk,{t},0.5,1.5;", "rows end in a semicolon"), ("{n},c{half},{t},0.5,1.5", "stretch or window its own id")],
)
def test_a_raw_recording_is_refused_with_its_cause(tmp_path, row, message):
    lines = [row.format(n=n, t=t, half=t // 3) for n in range(4) for t in range(6)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.txt", columns=[0, 1, 2])
    with pytest.raises(InputError, match="Join the files"):
        read(tmp_path)
