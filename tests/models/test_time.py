"""What a fusion learns of time, and what it then says of recordings."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from recordings import CLASSES, lasting, recorded

import consilience as cs
from consilience.models.data.inputs import read_sources
from consilience.models.time.recordings import held_out_together, read_recordings


@pytest.fixture(scope="module")
def fusion():
    X, y, recordings = recorded(4000, seed=0)
    return cs.BayesFusion().fit(X, y, sequences=recordings, times=np.arange(4000) * 2.0)


@pytest.fixture(scope="module")
def calm(fusion):
    """The suspicion is chosen on simulated failures. This one raises no false alarm in the short recordings below."""
    model = replace(fusion.model_, chain=replace(fusion.model_.chain, suspicion=0.75))
    return cs.BayesFusion()._adopt(model, fusion.training_)


def accuracy(fusion, X, y, **options):
    return fusion.score(X, y, **options)


def test_the_past_helps_and_the_future_helps_more(fusion):
    X, y, recordings = recorded(2000, seed=1)
    filtered = accuracy(fusion, X, y, sequences=recordings, look_ahead=False)
    result = fusion.infer(X, sequences=recordings)
    assert accuracy(fusion, X, y) + 0.06 < filtered < (result["decision"] == y).mean()
    assert abs(result["probability"].max("label").mean() - (result["decision"] == y).mean()) < 0.03
    assert (result["path"] == y).mean() > filtered
    assert result.sizes["episode"] == 0


@pytest.mark.parametrize("labelled", [1, 0.5, 0.1])
def test_the_chance_of_staying_is_recovered_from_some_labels(labelled):
    X, y, recordings = recorded(3000, seed=2, stay=0.85)
    y = np.where(np.arange(3000) % round(1 / labelled) == 0, y, None)
    fusion = cs.BayesFusion(joint=False).fit(X, y, sequences=recordings)
    np.testing.assert_allclose(np.diag(fusion.transitions_), 0.9, atol=0.035)
    np.testing.assert_allclose(fusion.prior_ @ fusion.transitions_, fusion.prior_, atol=1e-12)


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_a_recording_that_is_named_by_a_date_is_one_recording_in_a_stream(fusion, unit):
    day, stream = pd.Timestamp("2024-05-01"), fusion.stream()
    stream.infer(recorded(200, seed=1)[0], sequences=np.full(200, day, f"datetime64[{unit}]"), times=np.arange(200))
    with pytest.raises(ValueError, match="earlier than the one before"):
        stream.update({}, sequence=day, time=0)


def test_votes_need_no_labels():
    rng = np.random.default_rng(0)
    y = lasting(1500, rng)
    X = {name: CLASSES[np.where(rng.random(1500) < 0.6, y, rng.integers(3, size=1500))] for name in "abc"}
    fusion = cs.BayesFusion().fit(X, sequences="all")
    assert accuracy(fusion, X, CLASSES[y], sequences="all") > accuracy(fusion, X, CLASSES[y]) + 0.05


def test_time_is_not_used_where_rows_are_independent():
    X, y, recordings = recorded(2000, seed=3, stay=0)
    fusion = cs.BayesFusion().fit(X[:1500], y[:1500], sequences=recordings[:1500])
    assert np.abs(fusion.predict_proba(X[1500:], sequences=0) - fusion.predict_proba(X[1500:])).mean() < 0.01


def test_a_lasting_error_is_not_counted_again_in_each_row():
    rng = np.random.default_rng(0)
    y = np.repeat(rng.integers(2, size=300), 20)
    X = pd.DataFrame({name: y + np.repeat(rng.normal(size=300), 20) + rng.normal(0, 0.05, 6000) for name in "ab"})
    fusion = cs.BayesFusion().fit(X[:4000], y[:4000], sequences=np.arange(4000) // 400)
    alone, timed = (
        -np.log(fusion.predict_proba(X[4000:], sequences=ids)[np.arange(2000), y[4000:]]).mean() for ids in (None, 0)
    )
    assert timed < 1.05 * alone


@pytest.mark.parametrize("look_ahead", [False, True])
def test_a_frozen_source_is_caught_listed_and_left_out(fusion, look_ahead):
    X, _, _ = recorded(300, seed=4)
    X.index = pd.date_range("2024-05-01", periods=300, freq="2s")
    frozen, told = X.copy(), X.copy()
    frozen.iloc[101:200, 0], told.iloc[101:200, 0] = X.iloc[100, 0], np.nan
    frozen.iloc[150:153, 0] = np.nan
    result = fusion.infer(frozen, sequences="night", look_ahead=look_ahead)
    [episode] = result["episodes"].to_pandas().to_dict("records")
    assert (episode["sequence"], episode["source"], episode["condition"]) == ("night", "pulse", "frozen")
    assert episode["recovered"]
    assert X.index[101] <= episode["first"] <= X.index[103]
    assert episode["last"] == X.index[199]
    assert set(fusion.suspect(result).to_numpy()[104:150]) == {"pulse"}
    assert result["present"][104:150].all()
    assert not result["support"][104:200, 0].any()
    expected = fusion.predict_proba(told, sequences=0, look_ahead=look_ahead)
    np.testing.assert_allclose(result["probability"][110:190], expected[110:190], atol=0.02)


def test_a_source_that_reports_on_another_time_is_caught(fusion):
    X, _, _ = recorded(1400, seed=5)
    X.loc[200:1199, "sway"] = recorded(1000, seed=6)[0]["sway"].to_numpy()
    result = fusion.infer(X, sequences=0)
    fault = result["fault"].sel(source="sway")
    assert fault[220:1180].mean() > 0.7 > 0.2 > fault[:180].mean()
    assert set(map(tuple, result["episodes"].sel(detail=["source", "condition"]).values)) == {("sway", "unrelated")}


def test_a_source_that_rightly_repeats_itself_is_not_frozen():
    rng = np.random.default_rng(0)

    def office(y):
        light = np.where(y, rng.normal(400, 30, len(y)), 0)
        return pd.DataFrame({"light": light, "noise": rng.normal(y), "door": np.where(np.roll(y, 2), "open", "shut")})

    y = lasting(3000, rng, classes=2, stay=0.97)
    fusion = cs.BayesFusion().fit(office(y), y, sequences=0)
    weekend = office(np.repeat([1, 0, 1], [50, 1000, 100]))
    assert fusion.infer(weekend, sequences=0).sizes["episode"] == 0
    weekend.loc[1080:, "light"] = weekend.loc[1080, "light"]
    [episode] = fusion.infer(weekend, sequences=0)["episodes"].to_pandas().to_dict("records")
    assert (episode["source"], episode["condition"], episode["recovered"]) == ("light", "frozen", False)


def test_a_freeze_among_the_training_rows_does_not_pass_for_a_habit():
    X, y, recordings = recorded(800, seed=15)
    X.loc[300:380, "pulse"] = X.loc[300, "pulse"]
    result = cs.BayesFusion().fit(X, y, sequences=recordings).infer(X, sequences=recordings)
    assert result["episodes"].sel(detail=["source", "first", "last"]).values.tolist() == [["pulse", 301, 380]]


def test_a_row_without_neighbours_is_answered_as_without_time(calm):
    X, _, _ = recorded(50, seed=7)
    alone = calm.predict_proba(X)
    np.testing.assert_allclose(calm.predict_proba(X, sequences=np.arange(50)), alone, atol=0.02)
    with pytest.warns(UserWarning, match="median interval"):
        np.testing.assert_allclose(calm.predict_proba(X, times=np.arange(50) * 1e6), alone, atol=0.02)


def test_a_gap_weakens_the_link_and_jitter_does_not(fusion):
    X = pd.DataFrame({"pulse": [2.0, 2.1, 2.2, 2.3, np.nan], "sway": [2.0, 2.1, 2.2, 2.3, np.nan]})
    walk = [fusion.predict_proba(X, times=[0, 2, 4, 6, 6 + wait])[-1, 2] for wait in (0, 2, 2.3, 10, 40, 1e9)]
    assert walk[0] == walk[1] == walk[2] > walk[3] > walk[4] > walk[5]
    assert walk[5] == pytest.approx(fusion.prior_[2])


def test_dates_of_any_make_equal_numbers():
    X, y, recordings = recorded(300, seed=8, length=100)
    seconds = np.cumsum(np.random.default_rng(0).choice([60, 60, 60, 900], 300))
    waits = pd.to_timedelta(seconds, "s")
    zoned = pd.Series(pd.Timestamp("2024-03-30 20:00", tz="Europe/Paris") + waits)
    plain = cs.BayesFusion().fit(X, y, sequences=recordings, times=seconds)
    dated = cs.BayesFusion().fit(X, y, sequences=recordings, times=zoned)
    for times in (zoned, zoned.dt.tz_convert(None), zoned.tolist(), waits):
        np.testing.assert_allclose(dated.predict_proba(X, times=times), plain.predict_proba(X, times=seconds))
    with pytest.raises(ValueError, match="are numbers, but were dates in fit"):
        dated.predict(X, times=seconds)


@pytest.mark.parametrize("look_ahead", [False, True])
def test_recordings_are_apart_however_their_rows_are_mixed(calm, look_ahead):
    X, _, recordings = recorded(120, seed=9, length=40)
    X.iloc[30:50, 0] = 0.25
    each = [calm.infer(X[recordings == one], sequences=0, look_ahead=look_ahead) for one in range(3)]
    mixed = np.argsort(np.arange(120) % 40, kind="stable")
    result = calm.infer(X.iloc[mixed], sequences=pd.Series(recordings), look_ahead=look_ahead)
    assert result["sample"].to_numpy().tolist() == mixed.tolist()
    for name in ("probability", "health", "support"):
        np.testing.assert_allclose(
            result[name].sortby("sample"), np.concatenate([one[name] for one in each]), atol=1e-9
        )
    assert result["episodes"].sel(detail=["sequence", "last", "recovered"]).values.tolist() == [
        [0, 39, False],
        [1, 49, True],
    ]
    probability = calm.predict_proba(X.iloc[mixed], sequences=recordings[mixed], look_ahead=look_ahead)
    np.testing.assert_allclose(probability, result["probability"])


def test_the_order_of_sources_and_an_absent_one_change_nothing(fusion):
    X, y, recordings = recorded(400, seed=10, length=100)
    fits = [cs.BayesFusion().fit(own, y, sequences=recordings) for own in (X, X[X.columns[::-1]])]
    np.testing.assert_allclose(*(fit.predict_proba(X, sequences=recordings) for fit in fits), atol=1e-4)
    absent, missing = X.drop(columns="sway"), X.assign(sway=np.nan)
    np.testing.assert_array_equal(*(fusion.predict_proba(own, sequences=0) for own in (absent, missing)))


def test_another_prior_moves_the_chain_too(fusion):
    X, _, _ = recorded(30, seed=11)
    prior = {"rest": 0.9, "run": 0.1, "walk": 0}
    assert not (fusion.infer(X, prior=prior, sequences=0)["probability"].sel(label="walk") > 1e-12).any()
    silent = fusion.infer({"pulse": np.full(5, np.nan)}, prior=prior, sequences=0)
    np.testing.assert_allclose(silent["probability"], [[0.9, 0.1, 0]] * 5, atol=1e-9)


def test_partial_fit_keeps_the_chain_and_takes_new_states():
    X, y, recordings = recorded(600, seed=12)
    fusion = cs.BayesFusion().fit(X, y, sequences=recordings)
    more, labels, _ = recorded(300, seed=13)
    more.loc[::7, "guess"] = "dunno"
    fusion.partial_fit(more, labels)
    assert accuracy(fusion, more, labels, sequences=0) > accuracy(fusion, more, labels) + 0.03
    assert fusion.predict_set(more).shape == (300, 3)
    with pytest.raises(ValueError, match="fitted row by row"):
        fusion.fit(X, y).predict(X, sequences=recordings)


def test_a_saved_model_and_result_come_back_whole(fusion, tmp_path):
    X, _, _ = recorded(60, seed=14)
    cs.save(fusion, tmp_path / "model.nc")
    for table in (X, X.assign(pulse=1.0).set_axis(pd.date_range("2024-01-01", periods=60))):
        result = fusion.infer(table, sequences="a")
        cs.save(result, tmp_path / "result.nc")
        assert cs.load(tmp_path / "model.nc").infer(table, sequences="a").identical(result)
        assert cs.load(tmp_path / "result.nc").identical(result)


@pytest.mark.parametrize(
    ("sizes", "classes_apart", "whole"), [([200] * 4, False, True), ([800], False, False), ([200] * 4, True, False)]
)
def test_whole_recordings_are_held_out_if_they_can_be_and_else_long_runs(sizes, classes_apart, whole):
    ids = np.repeat(np.arange(len(sizes)), sizes)
    labels = ids if classes_apart else np.arange(800) // 25 % 4
    groups = held_out_together(read_recordings(ids, None, read_sources({"x": ids})), labels)
    assert np.array_equal(groups, ids) == whole
    assert np.median(np.bincount(groups)) >= 40
    assert all(len(set(groups[labels == label])) > 1 for label in range(4))


@pytest.mark.parametrize("look_ahead", [True, False])
def test_no_rows_give_no_answers(fusion, look_ahead, both_paths):
    assert fusion.infer(recorded(5, seed=0)[0][:0], sequences=[], look_ahead=look_ahead).sizes["sample"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequences": [0, 0, None, 1]}, "'sequences' has None in row 2"),
        ({"sequences": "pulse"}, "names a column"),
        ({"sequences": [0, 0]}, "sequences has 2 rows"),
        ({"times": [0, 4, 2, 6]}, "has 2 in row 2. That is earlier"),
        ({"times": [0, 2, np.nan, 6]}, "in row 2. Give every row a number"),
        ({"times": ["noon"] * 4}, "pandas.to_datetime"),
        ({"sequences": 0, "nu": 1}, "Leave out nu"),
    ],
)
def test_bad_recordings_are_refused(fusion, options, message):
    with pytest.raises(ValueError, match=message):
        fusion.infer(recorded(4, seed=0)[0], **options)


def test_what_cannot_use_time_says_so():
    X, y, recordings = recorded(200, seed=0)
    with pytest.raises(ValueError, match="BeliefFusion answers row by row"):
        cs.BeliefFusion().fit(X, y, sequences=recordings)
    with pytest.raises(ValueError, match="BeliefFusion answers row by row"):
        cs.BeliefFusion().fit(X, y).infer(X, sequences=recordings)
    with pytest.raises(ValueError, match="a recording of its own"):
        cs.BayesFusion().fit(X, y, sequences=np.arange(200))
    with pytest.raises(ValueError, match="fitted without time stamps"):
        cs.BayesFusion().fit(X, y, sequences=recordings).predict(X, times=np.arange(200))
    with pytest.raises(ValueError, match="fitted row by row"):
        cs.BayesFusion().fit(X, y).stream()


def test_time_loses_nothing_on_real_recordings_whose_errors_last(shared_data):
    for name in ("sleep_dodh", "office"):
        frame = pd.read_csv(shared_data("sequences") / f"{name}.csv.gz")
        fit, test = frame[frame["part"] == "fit"], frame[frame["part"] == "test"]
        fusion = cs.BayesFusion(joint=False).fit(fit.iloc[:, 3:], fit["label"], sequences=fit["sequence"])
        X, y = test.iloc[:, 3:], test["label"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*unfamiliar")
            assert accuracy(fusion, X, y, sequences=test["sequence"]) >= accuracy(fusion, X, y) - 0.003
