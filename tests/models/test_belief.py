from typing import get_args

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from samples import forest, four_kinds, independent, votes

import consilience as cs
from consilience import evidence as ev
from consilience.evidence.options import RULES
from consilience.models.trust.corrections import Correction

(X, y), (X_new, y_new) = forest(missing=0.1), forest(400, seed=1, missing=0.2)


def test_the_result_has_the_layout_of_the_bayesian_one():
    belief, bayes = (engine(four_kinds()).fit(X, y).infer(X_new) for engine in (cs.BeliefFusion, cs.BayesFusion))
    assert set(belief) == set(bayes) - {"log_likelihood", "joint"} | {
        "belief",
        "plausibility",
        "pignistic",
        "total_conflict",
    }
    assert belief.attrs["rule"] == "dpcr"
    xr.testing.assert_allclose(belief[["present", "fault", "conflict"]], bayes[["present", "fault", "conflict"]])
    assert (
        (belief["belief"] <= belief["pignistic"] + 1e-12) & (belief["pignistic"] <= belief["plausibility"] + 1e-12)
    ).all()
    assert (belief["decision"] == bayes["decision"]).mean() > 0.9


@pytest.mark.parametrize(
    "settings",
    [
        *({"rule": rule} for rule in RULES),
        *({"correction": correction} for correction in (*get_args(Correction), None)),
        {"construction": "bayesian"},
        {"construction": "ratio", "approximation": None, "calibrate": False},
        {"approximation": "outer", "k": 2, "alpha": 0.9},
    ],
    ids=str,
)
def test_every_setting_gives_sound_answers(settings):
    fusion = cs.BeliefFusion(four_kinds(), **settings).fit(X, y)
    assert_allclose(fusion.predict_proba(X_new).sum(axis=1), 1)
    assert fusion.score(X_new, y_new) > 0.72


@pytest.mark.parametrize(("correction", "beta"), [("confusion", "global"), ("contextual_confusion", "contextual")])
def test_the_published_pipeline_step_by_step(correction, beta):
    (scores, labels), (new, _) = (independent(rows, classes=15, strength=2.5, seed=rows) for rows in (300, 8))
    new["s1"][0] = np.nan
    fusion = cs.BeliefFusion.published(correction=correction).fit(scores, labels)
    confusions = {name: ev.Confusion.of(p.argmax(axis=1), labels, range(15)) for name, p in scores.items()}
    result, top = fusion.infer(new), fusion.top(new, 10)
    for row in range(8):
        corrected = [confusions[n].correct(p[row], beta=beta) for n, p in new.items() if not np.isnan(p[row, 0])]
        fused = ev.combine([ev.summation(ev.from_probabilities(p), 10) for p in corrected], "dpcr")
        assert_allclose(result["probability"][row], fused.pignistic(), atol=1e-10)
        assert_allclose(result["plausibility"][row], fused.contour(), atol=1e-10)
        assert top["label"][row].values.tolist() == ev.top(fused, 10, ties=np.mean(corrected, axis=0))


def test_a_rule_of_one_s_own():
    def half_and_half(masses):
        return ev.combine(masses, "dpcr", alpha=0.5)

    own, built_in = (
        cs.BeliefFusion(calibrate=False, correction="accuracy", **settings).fit(X, y).infer(cs.table(X_new)[:30])
        for settings in ({"rule": half_and_half}, {"alpha": 0.5})
    )
    xr.testing.assert_allclose(own, built_in)
    assert own.attrs["rule"] == "half_and_half"


def test_tied_classes_go_by_mean_probability():
    fusion = cs.BeliefFusion(k=1, calibrate=False, correction=None).fit(*independent(30, sources=2))
    new = {"s0": [[0.2, 0.3, 0.5]], "s1": [[0.3, 0.3, 0.4]]}
    assert_allclose(fusion.predict_proba(new), 1 / 3)
    assert fusion.top(new)["label"].values.tolist() == [[2, 1, 0]]
    assert fusion.predict(new).item() == fusion.infer(new)["decision"].item() == 2


def test_the_confusion_set_correction_is_on_only_where_it_helps():
    scores, labels = independent(600, sources=1, strength=4)
    assert not cs.BeliefFusion().fit(*independent(600)).confusion_corrected_
    swapped = cs.BeliefFusion(calibrate=False).fit({"s0": scores["s0"][:, [1, 2, 0]]}, labels)
    assert swapped.confusion_corrected_
    assert swapped.score({"s0": scores["s0"][:, [1, 2, 0]]}, labels) > 0.6


def test_a_wrong_source_is_discounted_in_its_rows():
    (scores, labels), (new, truth) = (independent(1000, classes=8, strength=3, seed=seed) for seed in (0, 1))
    new["s0"] = new["s0"][::-1]
    accuracy = [cs.BeliefFusion(correction=c).fit(scores, labels).score(new, truth) for c in ("auto", None)]
    assert accuracy[0] > max(0.9, accuracy[1] + 0.02)


def test_many_sources_get_a_rule_that_scales_and_a_named_one_is_refused_before_any_training():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=300)
    crowd = {f"w{i}": votes(rng, labels, 2, 0.65) for i in range(39)}
    fusion = cs.BeliefFusion().fit(crowd)
    assert (fusion.rule_, fusion.score(crowd, labels) > 0.93) == ("dempster", True)
    untrainable = dict.fromkeys(crowd, cs.Features("never looked at"))
    with pytest.raises(ValueError, match=r"'dpcr' on 39 sources may need more than 10\^18.*'dempster'"):
        cs.BeliefFusion(untrainable, rule="dpcr").fit(crowd, labels)


def test_total_conflict_spoils_no_other_row():
    fusion = cs.BeliefFusion(rule="dempster", calibrate=False, correction=None).fit(
        *independent(40, sources=2, classes=2)
    )
    with pytest.warns(UserWarning, match=r"total conflict in 1 row \(first: 0\)"):
        result = fusion.infer({"s0": [[1, 0], [1, 0]], "s1": [[0, 1], [0.6, 0.4]]})
    assert_allclose(result["probability"], [[0.5, 0.5], [1, 0]])
    assert_allclose(result["conflict"], [1, 0], atol=1e-9)
    assert_array_equal(result["total_conflict"], [True, False])


def test_sets_summaries_and_updates_work_as_in_the_bayesian_engine():
    fusion = cs.BeliefFusion(four_kinds()).fit(X, y).partial_fit(*forest(seed=2))
    covered = fusion.predict_set(X_new, 0.9).sel(label=xr.DataArray(y_new, dims="sample"))
    assert 0.86 < covered.mean() < 0.95
    assert not fusion.summary(X_new)["failing"].any()
