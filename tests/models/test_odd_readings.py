"""Readings and settings that are a little unlike the usual ones are used rightly, or refused."""

import numpy as np
import pandas as pd
import pytest
from exported import inputs_of, opened
from numpy.testing import assert_allclose
from recordings import recorded
from samples import crowd_answers, forest, machines, votes

import consilience as cs


def test_the_answer_moves_smoothly_as_a_source_is_turned_down():
    fusion, X = cs.BayesFusion().fit(*machines(1500)), machines(200, seed=1)[0]
    without = fusion.predict_proba(X.drop(columns="speed"))
    shares = [1e-9, 1e-3, 0.1, 0.5, 1]
    answers = [fusion.infer(X, {"speed": share * fusion.nu_[0]})["probability"] for share in shares]
    distances = [abs(answer - without).mean() for answer in answers]
    assert fusion.joint_
    assert distances == sorted(distances)
    assert distances[1] < 1e-3
    assert_allclose(answers[-1], fusion.predict_proba(X), atol=1e-9)


@pytest.fixture(scope="module")
def pictures():
    rng = np.random.default_rng(0)
    y = rng.integers(5, size=500)
    vectors = rng.normal(size=(5, 24))[y] + 0.7 * rng.normal(size=(500, 24))
    return vectors[y < 4], y[y < 4], vectors[y == 4]


def test_an_embedding_with_a_fixed_exponent_of_0_refuses_nothing(pictures):
    vectors, y, unknown = pictures
    result = cs.BayesFusion.naive({"e": cs.Embedding()}, nu=0).fit({"e": vectors}, y).infer({"e": unknown})
    assert result["recognised"].all()
    assert (result["known"] == 1).all()


@pytest.mark.filterwarnings("ignore:.*(is unlike every training picture|lacks some features)")
@pytest.mark.parametrize("gaps_in_fit", [False, True])
def test_gaps_in_an_embedding_leave_refusal_on(pictures, gaps_in_fit):
    def gappy(vectors):
        return np.where(np.arange(24) == np.arange(len(vectors))[:, None] % 24, np.nan, vectors)

    vectors, y, unknown = pictures
    fusion = cs.BayesFusion({"e": cs.Embedding()}).fit({"e": gappy(vectors) if gaps_in_fit else vectors}, y)
    assert fusion.infer({"e": gappy(unknown)})["recognised"].mean() < 0.2
    assert fusion.infer({"e": gappy(vectors)})["recognised"].mean() > 0.9


@pytest.mark.parametrize(("fitted", "given"), [(1, 100), (100, 1), (1, -1000)])
def test_a_confidence_on_another_scale_is_unfamiliar(fitted, given, tmp_path):
    rng = np.random.default_rng(0)
    y, sure = rng.integers(3, size=900), rng.uniform(0.4, 1, 900)
    fusion = cs.BayesFusion().fit(pd.DataFrame({"a.answer": votes(rng, y, 3, sure), "a.confidence": fitted * sure}), y)
    new = pd.DataFrame({"a.answer": 1, "a.confidence": [0.6 * given, 0.35 * fitted, np.nan]})
    cs.save(fusion, tmp_path / "model.nc")
    with pytest.warns(UserWarning, match="unfamiliar"):
        result = cs.load(tmp_path / "model.nc").infer(new)
    assert result["unfamiliar"].values.ravel().tolist() == [True, False, False]
    cs.export(fusion, tmp_path / "model.onnx")
    session, about = opened(tmp_path / "model.onnx")
    assert_allclose(session.run(["probability"], inputs_of(about, new))[0], result["probability"], atol=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_count_continues_its_trend_and_a_code_stays_a_category(sign):
    rng = np.random.default_rng(0)
    y = (rng.random(1500) < 0.2).astype(int)
    count, code = sign * rng.poisson(1 + 4 * y), 10 + 2 * rng.integers(4, size=1500) + votes(rng, y, 2, 0.8)
    fusion = cs.BayesFusion().fit({"count": count, "code": code, "noise": rng.integers(6, size=1500)}, y)
    assert fusion.summary()["kind"].values.tolist() == ["Measurement", "Category", "Category"]
    assert fusion.predict_proba({"count": [sign * (abs(count).max() + 2)]})[0, 1] > 0.8


@pytest.mark.parametrize("form", ["plain", "gaps", "abstentions", "answers"])
def test_a_first_vote_for_a_class_counts_as_other_votes_do(form):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=280)
    said = pd.Series(np.array(list("abcc"))[votes(rng, y, 4, 0.8)])
    said = said.mask(rng.random(280) < 0.2, {"gaps": None, "abstentions": "pass"}.get(form, said))
    X, new = pd.DataFrame({"j": said}), pd.DataFrame({"j": ["d"]})
    if form == "answers":
        X, new = (pd.DataFrame({"j.answer": own["j"], "j.confidence": rng.random(len(own))}) for own in (X, new))
    assert 0.45 < cs.BayesFusion().fit(X, np.array(list("abcd"))[y]).predict_proba(new)[0, 3] < 0.9


@pytest.mark.parametrize("rows_each", [1, 2])
def test_a_column_of_identifiers_is_refused_unless_it_is_declared(rows_each):
    X, y = {"who": [f"person {row // rows_each}" for row in range(60)]}, np.arange(60) % 3
    with pytest.raises(ValueError, match=r"'who' has \d+ different values in 60 rows, as an identifier"):
        cs.BayesFusion().fit(X, y)
    assert len(cs.BayesFusion.naive({"who": cs.Category()}).fit(X, y).sources_["who"].states_) == 60 // rows_each


@pytest.fixture(scope="module")
def timed():
    X, y, recordings = recorded(1200, seed=0)
    return cs.BayesFusion().fit(X, y, sequences=recordings, times=np.arange(1200.0)), recorded(30, seed=1)[0]


RESENT = np.repeat(np.arange(30), np.where(np.arange(30) % 7 == 3, 4, 1))


@pytest.mark.parametrize("look_ahead", [False, True])
def test_a_record_that_is_sent_again_changes_no_answer(timed, look_ahead, both_paths):
    fusion, X = timed
    again = X.iloc[RESENT].reset_index(drop=True)
    result, once = (
        fusion.infer(again, times=RESENT, look_ahead=look_ahead),
        fusion.infer(X, times=X.index, look_ahead=look_ahead),
    )
    for name in ("probability", "health"):
        assert_allclose(result[name], once[name][RESENT], atol=1e-9)
    assert (result["path"].values == once["path"].values[RESENT]).all()
    assert cs.cross_check(fusion, again[:9], times=RESENT[:9], look_ahead=look_ahead)["max_error"] < 1e-10


def test_a_stream_and_an_exported_filter_pass_over_a_record_that_is_sent_again(timed, tmp_path):
    fusion, X = timed
    expected, stream = fusion.predict_proba(X, times=X.index, look_ahead=False), fusion.stream()
    cs.export(fusion, tmp_path / "model.onnx")
    session, about = opened(tmp_path / "model.onnx")
    state = np.zeros((1, about["state_size"]), np.float32)
    for row, elapsed in zip(RESENT, np.diff(RESENT, prepend=0), strict=True):
        assert_allclose(stream.update(X.iloc[row], time=row)["probability"], expected[row], atol=1e-9)
        given = inputs_of(about, X[row : row + 1]) | {"state": state, "elapsed": np.float32([[elapsed]])}
        probability, state = session.run(["probability", "next_state"], given)
        assert_allclose(probability[0], expected[row], atol=1e-3)


@pytest.mark.parametrize("unit", [1000, 1 / 60])
def test_times_in_another_unit_are_noticed(timed, unit):
    fusion, X = timed
    stream = fusion.stream()
    for call in (
        lambda: fusion.predict(X, times=X.index * unit),
        lambda: fusion.stream().infer(X, times=X.index * unit),
        lambda: [stream.update(X.iloc[row], time=row * unit) for row in range(25)],
    ):
        with pytest.warns(UserWarning, match="Give times in the same unit as in fit") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


def test_a_plain_array_meets_a_crowd_only_where_the_order_is_certain():
    answers, y = crowd_answers(200, 8, 3, 2)
    shuffled, fusion = answers.sort_values("rater"), cs.BayesFusion().fit(answers)
    assert fusion.score(answers, y.to_numpy()) == fusion.score(shuffled, y) > 0.8
    for call in (
        lambda: fusion.score(shuffled, y.to_numpy()),
        lambda: cs.BayesFusion().fit(shuffled, y.tolist()),
        lambda: cs.BayesFusion().fit({"crowd": shuffled, "vote": y.to_numpy()}),
    ):
        with pytest.raises(ValueError, match=r"plain array.*a crowd's items in no sorted order"):
            call()


@pytest.mark.parametrize(("fitted", "given"), [(int, str), (str, float), ("Ann {}".format, " ann {}".format)])
def test_a_rater_is_known_however_the_name_is_typed(fitted, given):
    answers = crowd_answers(200, 8, 3, 2)[0]
    fusion = cs.BayesFusion().fit(known := answers.assign(rater=answers["rater"].map(fitted)))
    assert_allclose(
        fusion.predict_proba(answers.assign(rater=answers["rater"].map(given))), fusion.predict_proba(known)
    )


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_a_prior_may_be_an_array_in_the_order_of_the_classes(engine):
    X, y = forest(100)
    assert_allclose(engine(prior=[1, 3, 4]).fit(X, y, classes=["oak", "ash", "elm"]).prior_, [1 / 8, 3 / 8, 4 / 8])
    with pytest.raises(ValueError, match="the shares of 'ash', 'elm', 'oak' in that order"):
        engine(prior=np.ones(2)).fit(X, y)


def test_a_cap_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="cap=80, which only quantiser='uniform' uses"):
        cs.BayesFusion({"a": cs.Measurement(cap=80)}).fit({"a": [0.5, 1.5]}, [0, 1])
