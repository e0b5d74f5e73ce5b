"""Crowds and columns of votes, learned from their agreement."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import crowd_answers, majority_accuracy
from scipy.special import softmax
from sklearn.model_selection import cross_val_score

import consilience as cs
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.constants import ERRORS_A_CLASS, LIKENESS
from consilience.models.crowds.panel import Panel

SETS = ["CF", "MS", "SP", "ZC_all", "product", "face", "web", "trec", "bird", "rte"]


def wide(answers):
    return answers.pivot(index="item", columns="rater", values="answer")


def fit(answers, y=None, **options):
    return cs.BayesFusion({"crowd": cs.Crowd()}).fit({"crowd": answers}, y, **options)


def said(*triples):
    return {"crowd": pd.DataFrame(triples, columns=["item", "rater", "answer"])}


def confidence(fusion, X):
    return fusion.predict_proba(X).max(axis=1).mean()


def test_the_sparse_panel_is_its_formula_written_out():
    rng = np.random.default_rng(0)
    dense = rng.gamma(1, 3, (4, 3, 3)) * (rng.random((4, 1, 3)) < 0.7)
    by_cell = dense.swapaxes(1, 2).reshape(12, 3)
    cells = np.flatnonzero(by_cell.any(axis=1))
    panel = Panel.counted(cells, by_cell[cells], np.zeros(4, bool), np.array([5.0, 9.0, 2.0]))
    for rater, true in np.ndindex(4, 3):
        counts, odds = dense[rater, true], panel.odds[rater] * panel.typical_hits[true] / (1 - panel.typical_hits[true])
        hit = (counts[true] + LIKENESS * odds / (1 + odds)) / (counts.sum() + LIKENESS)
        errors = np.where(np.arange(3) == true, 0, counts + 2 * ERRORS_A_CLASS * panel.typical_errors[true])
        assert_allclose(panel.tables()[rater, true], np.where(errors > 0, (1 - hit) * errors / errors.sum(), hit))


def test_agreement_is_counted_between_different_raters():
    item, rater, answer = np.array([[0, 0, 1], [0, 0, 1], [0, 1, 1], [0, 2, 0], [1, 0, 0]]).T
    agreeing, others = Answers(item=item, rater=rater, answer=answer, items=2, raters=3, classes=2).company()
    assert (agreeing.tolist(), others.tolist()) == ([1, 1, 2, 0, 0], [2, 2, 3, 3, 0])


@pytest.mark.parametrize("form", [lambda answers: {"crowd": answers}, lambda answers: wide(answers).add_prefix("r")])
def test_raters_with_three_answers_each_do_as_well_as_their_majority(form):
    gains = []
    for seed in range(3):
        answers, y = crowd_answers(600, 600, 3, 4, skills=(0.65, 0.9), seed=seed)
        X, first = form(answers), answers.groupby("item")["answer"]
        fusion = cs.BayesFusion().fit(X)
        gains.append(fusion.score(X, y) - majority_accuracy(answers, y))
        unanimous = first.nunique() == 1
        assert_array_equal(fusion.predict(X)[unanimous], first.first()[unanimous])
    # The luck of the ties alone is worth 0.004.
    assert np.mean(gains) > -0.004


def test_memory_follows_the_answers():
    answers, y = crowd_answers(4000, 3000, 3, 4)
    fit(answers[:300])
    tracemalloc.start()
    fusion = fit(answers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 3000, "A table of items by raters would need more than a byte a cell."
    assert fusion.score({"crowd": answers}, y) > 0.8


def test_the_rates_are_recovered_and_the_probabilities_calibrated():
    skills = np.array([0.95, 0.85, 0.7, 0.6, 0.34])
    answers, y = crowd_answers(4000, 5, 5, 3, skills=skills)
    fusion = fit(answers)
    raters = fusion.raters().sortby("rater")
    assert_allclose(raters["accuracy"], skills, atol=0.025)
    assert_allclose(raters["sensitivity"], np.tile(skills, (3, 1)).T, atol=0.05)
    assert_allclose(raters["specificity"], np.tile(1 - (1 - skills) / 2, (3, 1)).T, atol=0.03)
    assert_allclose(raters["prevalence"], 1 / 3, atol=0.03)
    assert_allclose(raters["confusion"].sum("answer"), 1)
    assert_array_equal(raters["answers"], 4000)
    assert fusion.sources_["crowd"].correlation_ == 0
    assert confidence(fusion, answers) == pytest.approx(fusion.score(answers, y), abs=0.02)


@pytest.mark.parametrize("form", [lambda answers: {"crowd": answers}, lambda answers: wide(answers).add_prefix("r")])
def test_the_probabilities_allow_for_raters_who_err_together(form):
    answers, y = crowd_answers(2000, 30, 7, 3, skills=(0.75, 0.98), clarity=1.5)
    X = form(answers)
    fusion, plain = cs.BayesFusion().fit(X), cs.BayesFusion.naive().fit(wide(answers).add_prefix("r"))
    assert confidence(plain, wide(answers).add_prefix("r")) > fusion.score(X, y) + 0.07
    assert confidence(fusion, X) == pytest.approx(fusion.score(X, y), abs=0.05)


def test_columns_of_votes_and_a_crowd_get_the_same_rates():
    answers, _ = crowd_answers(300, 40, 4, 3)
    columns = cs.BayesFusion().fit(wide(answers).add_prefix("r")).raters()
    assert columns["rater"].values.tolist() == [f"r{number}" for number in range(40)]
    assert_allclose(columns["confusion"], fit(answers).raters()["confusion"].sortby("rater"), atol=1e-3)


def test_the_order_of_the_answers_changes_nothing():
    answers, _ = crowd_answers(200, 20, 5, 3, clarity=1.5)
    shuffled = answers.sample(frac=1, random_state=0)
    one, other = (fit(own).infer({"crowd": own})["probability"].sortby("sample") for own in (answers, shuffled))
    assert_allclose(one, other, atol=1e-6)


def test_rows_of_grouped_tables_can_be_joined_and_shuffled():
    answers, _ = crowd_answers(60, 8, 4, 3)
    fusion, halves = fit(answers), (answers[answers["item"] % 2 == half] for half in (0, 1))
    joined = pd.concat([cs.table({"crowd": half}) for half in halves]).sample(frac=1, random_state=0)
    assert_allclose(fusion.predict_proba(joined), fusion.predict_proba(answers)[joined.index])


def test_a_long_table_of_any_make_is_a_crowd_by_itself():
    answers, _ = crowd_answers(60, 8, 4, 3)
    table = pa.table(answers.assign(seconds=3.0))
    assert_array_equal(cs.BayesFusion().fit(table).predict_proba(table), fit(answers).predict_proba(answers))


def test_a_weight_counts_as_that_many_items():
    answers, _ = crowd_answers(100, 5, 5, 2)
    twice = pd.concat([answers, answers.assign(item=answers["item"] + 100)])
    assert_allclose(fit(answers, sample_weight=[2] * 100).raters()["confusion"], fit(twice).raters()["confusion"])


def test_repeated_answers_are_all_used_but_count_for_less():
    fusion = fit(crowd_answers(300, 5, 5, 2, skills=(0.7, 0.7))[0])
    once, thrice, three, split = (
        fusion.predict_proba(said(*triples))[0, 1]
        for triples in (
            [(0, 0, 1)],
            [(0, 0, 1)] * 3,
            [(0, rater, 1) for rater in range(3)],
            [(0, 0, 1), (0, 0, 1), (0, 0, 0)],
        )
    )
    assert 0.5 < split < once < thrice < three


def test_a_table_given_twice_is_no_more_convincing():
    answers, _ = crowd_answers(300, 20, 4, 3)
    twice = pd.concat([answers, answers])
    assert_array_equal(fit(twice).raters()["answers"], 2 * fit(answers).raters()["answers"])
    assert_allclose(fit(twice).predict_proba(twice), fit(answers).predict_proba(answers), atol=0.01)


def test_a_new_rater_is_trusted_like_a_typical_one():
    fusion = fit(crowd_answers(1000, 5, 5, 2, skills=np.array([0.95, 0.8, 0.8, 0.8, 0.6]))[0])
    best, usual, worst, new = fusion.predict_proba(said(*enumerate_votes([0, 1, 4, "new"])))[:, 1]
    assert worst < new < best
    assert new == pytest.approx(usual, abs=0.05)


def enumerate_votes(raters):
    return [(item, rater, 1) for item, rater in enumerate(raters)]


@pytest.mark.parametrize("form", [lambda answers: {"crowd": answers}, wide])
def test_a_class_that_only_one_rater_names_stays_a_class(form):
    answers, _ = crowd_answers(200, 4, 4, 2)
    answers = answers.assign(answer=np.array(["cat", "dog"])[answers["answer"]], rater=answers["rater"].astype(str))
    X = form(pd.concat([answers, pd.DataFrame({"item": range(200, 208), "rater": "0", "answer": "fox"})]))
    fusion = cs.BayesFusion().fit(X)
    assert fusion.predict(X)[200:].tolist() == ["fox"] * 8


def test_two_raters_cannot_be_told_apart_without_labels_or_known_counts():
    answers, y = crowd_answers(3000, 2, 2, 2, skills=np.array([0.95, 0.65]))
    columns, counts = wide(answers).add_prefix("r"), pd.DataFrame([[950, 50], [50, 950]], [0, 1], [0, 1])
    for X in (columns, {"crowd": answers}):
        with pytest.warns(UserWarning, match="cannot be identified"):
            cs.BayesFusion().fit(X)
    informed = [
        cs.BayesFusion({"r0": cs.Category(pseudo_count=counts), "r1": cs.Category()}).fit(columns),
        cs.BayesFusion({"r0": cs.Category(pseudo_count=counts.to_numpy()), "r1": cs.Category()}).fit(columns),
        cs.BayesFusion({"crowd": cs.Crowd(pseudo_count={0: counts})}).fit(answers),
        fit(answers, y[:300]),
    ]
    for fusion in informed:
        assert_allclose(fusion.raters()["accuracy"].sortby("rater"), [0.95, 0.65], atol=0.04)


def test_last_months_counts_add_to_labelled_rows_and_are_saved(tmp_path):
    y, votes = ["cat", "dog"] * 5, {"ann": ["cat", "dog"] * 4 + ["dog", "cat"]}
    counts = {"cat": {"cat": 96, "dog": 0, "unsure": 3}, "dog": {"dog": 46, "cat": 49}}
    fusion = cs.BayesFusion({"ann": cs.Category(pseudo_count=pd.DataFrame(counts).T)}).fit(votes, y)
    assert_array_equal(fusion.training_.rows.counts[0], [[100, 1, 3], [50, 50, 0]])
    cs.save(fusion, tmp_path / "model.nc")
    loaded = cs.load(tmp_path / "model.nc")
    assert_allclose(loaded.predict_proba({"ann": ["cat"]}), [[2 / 3, 1 / 3]], atol=0.02)
    assert_array_equal(
        loaded.set_params(ann__pseudo_count=counts).fit(votes, y).training_.rows.counts[0][1], [50, 50, 0]
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (cs.Category(pseudo_count=[[1, 2, 3]]), r"has the shape \(1, 3\)"),
        (cs.Category(pseudo_count={"cow": {"cat": 1}}), "names 'cow', which is not a class"),
        (cs.Category(pseudo_count=[[1, -2], [3, 4]]), "negative"),
        (cs.Category(pseudo_count="many"), "not a table of numbers"),
        (cs.Crowd(), "columns 'item', 'rater' and 'answer'"),
    ],
)
def test_bad_declarations_are_refused(source, message):
    with pytest.raises(ValueError, match=message):
        cs.BayesFusion({"ann": source}).fit({"ann": ["cat", "dog"] * 5}, ["cat", "dog"] * 5)


def test_bad_answers_are_refused_or_counted():
    answers, y = crowd_answers(50, 5, 3, 2, skills=(0.85, 0.95))
    with pytest.raises(ValueError, match="has the columns 'item', 'worker', 'answer'"):
        fit(answers.rename(columns={"rater": "worker"}))
    with pytest.raises(ValueError, match="an answer with no rater in row 4"):
        fit(answers.assign(rater=answers["rater"].mask(answers.index == 4)))
    with pytest.raises(ValueError, match="none of which is a class"):
        fit(answers, y.map({0: "no", 1: "yes"}))
    with pytest.raises(ValueError, match="labels go by item"):
        fit(answers, pd.Series(y[answers["item"]].to_numpy()))
    with pytest.warns(UserWarning, match="has the answers 5 in 2 rows.*classes="):
        fit(answers.assign(answer=answers["answer"].mask(answers.index < 4, 5)), y)
    with pytest.warns(UserWarning, match="has the answers 7.0 in 1 row"):
        result = fit(answers).infer(said(("a", 0, 7), ("b", 0, None), ("c", 0, 1)))
    assert result["present"].sel(source="crowd").to_series().to_dict() == {"a": False, "b": False, "c": True}


def test_answers_that_are_no_class_are_abstentions():
    answers, _ = crowd_answers(200, 5, 5, 2)
    idle = answers.index % 7 == 3
    marked = answers.assign(answer=answers["answer"].mask(idle, -1))
    with pytest.warns(UserWarning, match="classes="):
        guessed = fit(marked)
    for fusion in (guessed, fit(marked, classes=[0, 1])):
        assert_allclose(fusion.predict_proba(marked), fit(answers[~idle]).predict_proba(marked.mask(marked < 0)))


def test_a_few_labels_put_a_misled_crowd_right():
    answers, y = crowd_answers(1000, 5, 5, 2, skills=np.array([0.9, 0.9, 0.25, 0.25, 0.25]))
    assert fit(answers, y[::-1][:60]).score(answers, y) > 0.9


def test_labelled_items_are_held_out_of_their_own_reports():
    answers, y = crowd_answers(400, 300, 5, 2, skills=(0.5, 0.5))
    with pytest.warns(UserWarning, match="no better|nothing"):
        assert fit(answers, y).summary()["accuracy"].item() < y.value_counts(normalize=True).max() + 0.05


def test_a_classifier_beside_the_crowd_shows_who_is_right_where_raters_never_meet():
    answers, y = crowd_answers(3000, 3, 1, 2, skills=np.array([0.95, 0.75, 0.5]))
    logits = 1.5 * (1.5 * np.eye(2)[y] + np.random.default_rng(1).normal(size=(3000, 2)))
    X = {"crowd": answers, "camera": pd.DataFrame(softmax(logits, axis=1), columns=pd.Index([0, 1]))[::-1]}
    fusion = cs.BayesFusion().fit(X)
    assert_allclose(fusion.raters()["accuracy"].sortby("rater"), [0.95, 0.75, 0.5], atol=0.06)
    assert fusion.score(X, y) > max(fusion.score({name: X[name]}, y) for name in X) + 0.02


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
@pytest.mark.parametrize("labels", [0, 100, 300])
def test_a_crowd_works_with_the_rest_of_the_library(engine, labels, tmp_path):
    answers, y = crowd_answers(300, 20, 4, 3)
    X = {"crowd": answers, "expert": y[:200].mask(y.index[:200] % 9 == 0, 0)}
    fusion = engine().fit(X, y[:labels] if labels else None)
    cs.save(fusion, tmp_path / "model.nc")
    loaded = cs.load(tmp_path / "model.nc")
    assert_array_equal(loaded.predict_proba(X), fusion.predict_proba(X))
    assert loaded.raters().identical(fusion.raters())
    assert fusion.raters()["rater_source"].values.tolist() == ["crowd"] * 20 + ["expert"]
    assert fusion.score(X, y) > 0.88
    assert fusion.infer({"expert": X["expert"]})["present"].sum("sample").values.tolist() == [0, 200]
    if labels:
        assert fusion.predict_set(X, 0.9).values[y.index, y].mean() >= 0.88
    with pytest.raises(ValueError, match="Call fit with them all"):
        fusion.partial_fit(X, y)
    if engine is cs.BayesFusion:
        assert cs.cross_check(fusion, cs.table(X)[:3])["max_error"] < 1e-10


def test_a_crowd_goes_through_torch_and_scikit_learn():
    pytest.importorskip("torch")
    answers, y = crowd_answers(200, 10, 4, 3)
    fusion = fit(answers, y)
    module = fusion.to_torch()
    assert_allclose(module(module.inputs(answers)).exp(), fusion.predict_proba(answers))
    assert cross_val_score(cs.BayesFusion(), cs.table({"crowd": answers}), y, cv=2).mean() > 0.8


def test_later_labels_leave_sparse_columns_as_good_as_they_were():
    answers, y = crowd_answers(300, 200, 3, 4)
    X = wide(answers).add_prefix("r")
    fusion = cs.BayesFusion().fit(X)
    before = fusion.score(X, y)
    assert fusion.partial_fit(X[:5], y[:5]).score(X, y) > before - 0.02


@pytest.mark.parametrize("silence", [np.nan, -1])
def test_rules_that_name_one_class_need_no_labels(silence):
    rng = np.random.default_rng(0)
    y, named, false_alarms = rng.integers(2, size=3000), np.array([0, 0, 0, 1, 1, 1]), [0.02, 0.05, 0.2] * 2
    fires = rng.random((3000, 6)) < np.where(y[:, None] == named, 0.4, false_alarms)
    X = pd.DataFrame(np.where(fires, named, silence)).add_prefix("rule")
    fusion, heard = cs.BayesFusion().fit(X, classes=[0, 1]), fires.any(axis=1)
    votes = pd.DataFrame(np.argwhere(fires), columns=["item", "rater"]).assign(answer=lambda own: named[own["rater"]])
    assert fusion.score(X[heard], y[heard]) > majority_accuracy(votes, pd.Series(y))
    raters = fusion.raters()
    assert raters["is_rule"].all()
    assert raters["accuracy"][[2, 5]].max() < raters["accuracy"][[0, 3]].min()
    assert fit(votes).raters()["is_rule"].all()


def test_a_fusion_without_raters_says_so():
    with pytest.raises(ValueError, match="has no raters"):
        cs.BayesFusion().fit({"height": np.arange(40.0) / 3}, np.arange(40) // 20).raters()


def test_ten_real_crowds(shared_data):
    figures = []
    for name in SETS:
        answers, truth = (pd.read_csv(shared_data("crowds") / f"{name}.{part}.csv.gz") for part in ("answers", "truth"))
        y, fusion = truth.set_index("item")["label"], fit(answers)
        scored = answers[answers["item"].isin(y.index)]
        figures.append([fusion.score(scored, y), confidence(fusion, scored), majority_accuracy(scored, y)])
    accuracy, sureness, majority = np.array(figures).T
    assert accuracy.mean() >= 0.83
    assert (accuracy >= majority - 0.015).all()
    assert np.abs(sureness - accuracy).mean() <= 0.08


@pytest.mark.parametrize("name", ["youtube_rules", "trec_rules"])
def test_real_rules(shared_data, name):
    table = pd.read_csv(shared_data("league") / f"{name}.csv.gz")
    X, y, test = table.drop(columns=["label", "part"]), table["label"], table["part"] == "test"
    votes = X[test].rename_axis("item").reset_index().melt("item", value_name="answer").dropna()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing can be learned|Source .* never did in fit")
        assert cs.BayesFusion().fit(X[~test]).score(X[test], y[test]) >= majority_accuracy(votes, y) - 0.01


def test_the_classic_tables_give_the_rates_of_maximum_likelihood(shared_data):
    teeth = pd.read_csv(shared_data("crowds") / "caries.csv")
    dentists = cs.BayesFusion().fit(teeth.drop(columns="n"), sample_weight=teeth["n"]).raters().sel(label=2)
    assert_allclose(dentists["prevalence"], 0.2, atol=0.03)
    assert_allclose(dentists["sensitivity"], [0.404, 0.706, 0.591, 0.485, 0.913], atol=0.03)
    assert_allclose(dentists["specificity"], [0.994, 0.898, 0.987, 0.969, 0.696], atol=0.03)
    patients = pd.read_csv(shared_data("crowds") / "anesthesia.csv").rename(columns={"rating": "answer"})
    assert_allclose(fit(patients).raters()["prevalence"], [0.40, 0.42, 0.11, 0.07], atol=0.05)
