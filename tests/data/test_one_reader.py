"""Files, frames and dicts mean the same to every detector, to `find_outliers` and to the command."""

import wave

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import fastsvdd
from tests.command_line import HEALTHY, WEEK, table, text
from tests.support import gaussian

pytestmark = pytest.mark.filterwarnings("ignore:.* leaves out")
RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame((gaussian(400, 2) * [9, 2] + [60, 5]).round(1), columns=["load", "flow"])
ZIPF = np.arange(1, 301) ** -1.0


def fast(**parameters):
    return fastsvdd.FastSVDD(64, missing="impute", random_state=0, **parameters)


def roles_by_reader(frame, run):
    """The roles that each way of fitting gives the frame's columns, and which columns each uses."""
    frame.to_csv("table.csv", index=False)
    run("fit table.csv -o table.svdd --set width=64")
    run("fit table.csv -o series.svdd --method series")
    models = {
        "FastSVDD": fast().fit(frame),
        "KernelDensity": fastsvdd.KernelDensity(missing="impute").fit(frame),
        "fit": fastsvdd.load("table.svdd"),
        "SeriesDetector": fastsvdd.SeriesDetector().fit(frame),
        "fit --method series": fastsvdd.load("series.svdd"),
    }
    roles = {name: {field.name: field.role for field in each.model_.schema.fields} for name, each in models.items()}
    used = {name: list(each.feature_names_in_) for name, each in models.items()}
    return roles | {"find_outliers": fastsvdd.find_outliers(frame).roles}, used


@pytest.mark.parametrize(
    ("values", "role"),
    [
        (NUMBERS.load.astype(str) + "%", "number"),
        (NUMBERS.load.astype(str).mask(RNG.random(400) < 0.02, "?"), "number"),
        ([f"B-{at // 4}" for at in range(400)], "identifier"),
        (RNG.poisson(50, 400).cumsum(), "counter"),
        (RNG.choice(["on", "off"], 400, p=[0.9, 0.1]), "category"),
        ([f"part {at} was checked" for at in range(400)], "free text"),
    ],
    ids=["percentages", "question marks", "order codes", "counter", "states", "notes"],
)
def test_a_column_has_one_role(run, values, role):
    roles, used = roles_by_reader(NUMBERS.assign(extra=values), run)
    assert {reader: found["extra"] for reader, found in roles.items()} == dict.fromkeys(roles, role)
    for reader, names in used.items():
        is_watched = role == "counter" and "series" in reader.lower()
        assert ("extra" in names) == (role in ("number", "category") or is_watched)


def test_units_and_question_marks_are_read_as_numbers_and_gaps():
    plain = NUMBERS.assign(flow=NUMBERS.flow.mask(RNG.random(400) < 0.02))
    written = plain.assign(load=plain.load.astype(str) + "%", flow=plain.flow.astype(object).fillna("?").astype(str))
    assert np.array_equal(fast().fit(written).anomaly_score(written), fast().fit(plain).anomaly_score(plain))


def test_many_postcodes_with_zipfs_counts_are_a_category():
    codes = [f"z{rank}" for rank in RNG.choice(300, 3000, p=ZIPF / ZIPF.sum()) + 1]
    frame = pd.DataFrame({"x": gaussian(3000, 1)[:, 0], "postcode": codes})
    assert len(fast().fit(frame).model_.schema.categories[1]) == len(set(codes)) > 256


@pytest.mark.parametrize("written", [{}, {"sep": ";", "decimal": ","}, {"header": False}])
def test_a_model_of_the_command_scores_what_pandas_reads_from_its_file(run, written):
    with_units = HEALTHY.assign(température=HEALTHY.température.astype(str) + " °C")
    (HEALTHY if written else with_units).to_csv("export.csv", index=False, **written)
    run("fit export.csv -o other --set width=64")
    expected, model = table(run("score other export.csv"), float_precision="round_trip"), fastsvdd.load("other")
    frame = pd.read_csv("export.csv", sep=written.get("sep", ","), header=0 if "header" not in written else None)
    for X in (frame, "export.csv"):
        np.testing.assert_array_equal(model.anomaly_score(X), expected.anomaly_score)


FORMS = {
    "path": lambda frame: frame.to_csv("rows.csv", index=False) or "rows.csv",
    "parquet": lambda frame: frame.to_parquet("rows.parquet") or "rows.parquet",
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
    "record batch": pa.record_batch,
    "dicts": lambda frame: frame.to_dict("records"),
    "columns": lambda frame: frame.to_dict("list"),
    "reversed": lambda frame: frame[frame.columns[::-1]],
    "renamed": lambda frame: frame.rename(columns=str.upper),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_commands_model_and_scores(run, form):
    expected = table(run("score model week.csv"), float_precision="round_trip").anomaly_score
    np.testing.assert_array_equal(fastsvdd.load("model").anomaly_score(FORMS[form](WEEK)), expected)
    np.testing.assert_array_equal(fast().fit(FORMS[form](HEALTHY)).anomaly_score(WEEK), expected)


def test_one_dict_is_one_row(run):
    model = fastsvdd.load("model")
    scores = [model.anomaly_score(row) for row in WEEK.to_dict("records")]
    np.testing.assert_allclose(np.concatenate(scores), model.anomaly_score(WEEK), rtol=1e-5)
    with pytest.raises(ValueError, match="lacks the model's columns mode"):
        model.anomaly_score({"température": 60, "oil pressure": 300})


def test_fit_names_the_columns_that_it_leaves_out_in_one_warning(recwarn):
    model = fast().fit(HEALTHY)
    assert [str(each.message).split(". ")[0] for each in recwarn] == [
        "FastSVDD leaves out time (time), id (identifier), note (free text)"
    ]
    assert list(model.feature_names_in_) == ["température", "oil pressure", "mode"]
    shares = model.explain(WEEK.assign(added=1.0))
    assert shares.shape == (60, 7)
    assert not shares[:, [0, 1, 5, 6]].any()
    assert shares[5].argmax() == 3
    np.testing.assert_allclose(shares.sum(axis=1), 1)


@pytest.mark.parametrize(
    "name", ["FastSVDD", "DeepSVDD", "KernelSVDD", "KernelDensity", "OneClassSVM", "SeriesDetector"]
)
def test_columns_overrules_the_roles(name, recwarn):
    detector = getattr(fastsvdd, name)()
    assert list(detector.fit(HEALTHY, columns=["id", "oil pressure"]).feature_names_in_) == ["id", "oil pressure"]
    assert not [each for each in recwarn if "leaves out" in str(each.message)]
    assert len(detector.fit_predict(HEALTHY, columns=["oil pressure"])) == len(HEALTHY)
    with pytest.raises(ValueError, match="has no column 'speed'"):
        detector.fit(HEALTHY, columns=["speed"])


def test_an_array_may_still_have_the_columns_that_were_left_out():
    frame = NUMBERS.assign(count=np.arange(400) * 3)
    model = fast().fit(frame)
    with pytest.warns(UserWarning, match="feature names"):
        assert np.array_equal(model.anomaly_score(frame.to_numpy()), model.anomaly_score(frame))


def test_a_column_of_vectors_is_one_name_for_several_numbers():
    values = gaussian(300, 5)
    frame = pd.DataFrame({"embedding": list(values[:, :4]), "price": values[:, 4]})
    model = fast().fit(frame)
    assert sorted(model.feature_names_in_) == ["embedding", "price"]
    assert np.array_equal(model.anomaly_score(frame), fast().fit(values).anomaly_score(values))
    row = {"price": 0.1, "embedding": [0, 0, 9, 0]}
    assert model.is_anomaly(row).tolist() == [True]
    assert model.explain(row)[0, 1] > 0.8
    alone = fast().fit(frame[["embedding"]])
    assert alone.anomaly_score({"embedding": values[0, :4]}) == pytest.approx(alone.anomaly_score(frame)[:1], rel=1e-5)


def test_one_class_svm_takes_a_frame_as_scikit_learn_does():
    frame = NUMBERS.assign(id=np.arange(400))
    model = fastsvdd.OneClassSVM().fit(frame)
    assert list(model.feature_names_in_) == ["load", "flow", "id"]
    with pytest.raises(ValueError, match="columns differ"):
        model.predict(frame[["flow", "load", "id"]])


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    for at in range(4):
        HEALTHY[100 * at : 100 * at + 100].to_parquet(tmp_path / f"part {at}.parquet")
    expected = fast().fit(HEALTHY).anomaly_score(WEEK)
    for X in (tmp_path, str(tmp_path), sorted(tmp_path.iterdir())):
        assert np.array_equal(fast().fit(X).anomaly_score(WEEK), expected)
    assert fastsvdd.find_outliers(tmp_path, top=3) == fastsvdd.find_outliers(HEALTHY, top=3)


def test_a_sound_file_is_named_as_one(tmp_path):
    with wave.open(str(tmp_path / "hum.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(8000))).astype(np.int16).tobytes())
    for detector in (fast(), fastsvdd.SeriesDetector()):
        with pytest.raises(ValueError, match="is a WAV file"):
            detector.fit(tmp_path / "hum.wav")


@pytest.mark.parametrize("header", [True, False])
def test_decimal_commas_that_are_as_many_as_the_separators_of_training(run, tmp_path, header):
    frame = pd.DataFrame((gaussian(200, 5) * 9 + 70).round(2)).add_prefix("x")
    frame.insert(0, "id", [f"A-{at}" for at in range(200)])
    frame.to_csv("commas.csv", index=False)
    (tmp_path / "semicolons.csv").write_text(text(frame[:9], sep=";", decimal=",", float_format="%.2f", header=header))
    run("fit commas.csv -o other --set width=64")
    scores = [table(run(f"score other {name}.csv")).anomaly_score[:9] for name in ("commas", "semicolons")]
    np.testing.assert_allclose(*scores, rtol=1e-5)


def test_a_log_is_read_from_its_path_and_keeps_the_spelling_of_its_dates(tmp_path):
    hours = pd.date_range("2025-01-01", "2025-02-04", freq="h")
    log = pd.DataFrame({"at": hours.strftime("%m/%d/%Y %H:%M"), "x": gaussian(len(hours), 1)[:, 0]})
    log[:744].to_csv(tmp_path / "january.csv", index=False)
    fastsvdd.SeriesDetector().fit(tmp_path / "january.csv").save(tmp_path / "model")
    day = log[log["at"].str.startswith("02/03")].assign(x=[0] * 20 + [99] * 4)
    assert fastsvdd.load(tmp_path / "model").incidents(day)[0].start.date().isoformat() == "2025-02-03"


@pytest.mark.parametrize("form", ["path", "dicts", "reversed"])
def test_the_picture_of_an_explanation_blames_the_models_column(run, form):
    rows = WEEK.assign(mode=WEEK["mode"].mask(WEEK.index == 9, "stuck"))
    for row, column, value in ((5, "oil pressure", "-400.0"), (9, "mode", "stuck")):
        ax = fastsvdd.plot.explanation(fastsvdd.load("model"), FORMS[form](rows), row, ax=Figure().subplots())
        assert ax.get_yticklabels()[-1].get_text() == column
        assert ax.texts[-1].get_text().startswith(f"{value}, expected")


@pytest.mark.parametrize("values", [pd.cut(NUMBERS.load, 3), pd.Categorical([1, "x", None, 2.0] * 100)])
def test_a_categorical_type_may_hold_anything(values):
    model = fast().fit(frame := NUMBERS.assign(kind=values))
    assert len(model.model_.schema.categories[2]) == 3
    assert model.is_anomaly(frame).mean() < 0.1


@pytest.mark.parametrize("values", [["1", "2", "3", "5+"], ["true", "false", "unknown"], ["0", "1", "2", "N", "R"]])
def test_few_values_of_which_some_are_words_are_a_category(values):
    assert len(fast().fit(NUMBERS.assign(kind=np.resize(values, 400))).model_.schema.categories[2]) == len(values)


def test_the_length_of_a_vector_is_that_of_training():
    values = gaussian(300, 3)
    model = fast().fit({"v": values, "x": values[:, 0]})
    for column in (values, pd.Series(list(values))):
        assert model.is_anomaly({"v": column, "x": values[:, 0]}).mean() < 0.1
    with pytest.raises(ValueError, match="have 4 values, and the model's have 3"):
        model.anomaly_score({"v": [0, 0, 0, 99], "x": 0})
    rows = [{"v": None, "x": 0}, {"v": [0, 0], "x": 0}, *[{"v": [0, 0, 0], "x": 0}] * 2]
    assert model.is_anomaly(rows).tolist() == [True, True, False, False]
    assert model.is_anomaly(rows[0]).tolist() == [True]


def test_names_that_are_numbers_are_matched_as_names():
    frame = pd.DataFrame(gaussian(300, 3) + np.array([0, 10, 20]), columns=[5, 3, 1])
    model = fast().fit(frame)
    assert np.array_equal(model.anomaly_score(frame[[1, 3, 5]]), model.anomaly_score(frame))


def test_a_category_of_decimals_survives_pandas(run):
    NUMBERS.assign(size=RNG.choice(["0.50", "1.50", "2.25"], 400)).to_csv("sizes.csv", index=False)
    run("fit sizes.csv -o other --categorical size --set width=64")
    model = fastsvdd.load("other")
    assert np.array_equal(model.anomaly_score(pd.read_csv("sizes.csv")), model.anomaly_score("sizes.csv"))


def test_large_sorted_measurements_and_a_shuffled_index_keep_their_roles():
    frame = NUMBERS.assign(size=np.sort(RNG.normal(5e9, 1e8, 400))).set_axis(RNG.permutation(400))
    assert list(fast().fit(pa.table(frame)).feature_names_in_) == ["load", "flow", "size"]


def test_a_stream_keeps_a_column_that_is_empty_in_its_first_rows():
    frame = NUMBERS.assign(flow=NUMBERS.flow.mask(NUMBERS.index < 5), count=np.arange(400))
    model = fast().partial_fit(frame[:5][["load", "flow"]]).partial_fit(frame[5:])
    assert model.is_anomaly({"load": 60, "flow": 1000}).all()
    assert list(fast().partial_fit(frame[:5], columns=["load"]).feature_names_in_) == ["load"]


def test_a_unit_that_training_did_not_show_is_a_word_in_a_lone_row_too():
    with pytest.warns(UserWarning, match="holds numbers, but here has '60k'"):
        fast().fit(NUMBERS).anomaly_score({"load": "60k", "flow": 5})
