import numpy as np
import pytest
from numpy.testing import assert_allclose
from plain_rules import random_mass, subsets

from consilience import evidence as ev
from consilience.evidence import Mass
from consilience.evidence.estimation import corrected_contours

FRAME = ["oak", "elm", "ash"]
M = Mass({"oak": 0.6, ("oak", "elm"): 0.3, ("oak", "elm", "ash"): 0.1}, frame=FRAME)


def test_a_name_is_one_class_and_the_repr_reads_back():
    assert Mass({"car": 1}).focal == {frozenset(["car"]): 1}
    assert eval(repr(M)).focal == pytest.approx(M.focal)
    assert len(repr(ev.from_probabilities(np.arange(1, 1001) / 500500))) < 1000


def test_set_functions_by_hand():
    assert (M.belief(["oak", "elm"]), M.plausibility("elm"), M.commonality(["oak", "elm"])) == pytest.approx(
        (0.9, 0.4, 0.4)
    )
    assert M.pignistic().to_series().to_dict() == pytest.approx({"oak": 47 / 60, "elm": 11 / 60, "ash": 2 / 60})
    assert_allclose(M.plausibility_transform(), np.array([1, 0.4, 0.1]) / 1.5)
    assert M.conjunctive_weights() == pytest.approx({frozenset(["oak"]): 0.4, frozenset(["oak", "elm"]): 0.25})


@pytest.mark.parametrize("seed", range(5))
def test_constructions_keep_their_promises(seed):
    p = np.random.default_rng(seed).multinomial(10, np.ones(6) / 6) / 10
    assert_allclose(ev.from_probabilities(p).pignistic(), p)
    assert_allclose(ev.from_probabilities(p, construction="ratio").plausibility_transform(), p)
    cumulative = ev.from_probabilities(p, construction="cumulative")
    assert all(cumulative.belief(own) <= p[list(own)].sum() + 1e-12 for own in subsets(range(6)))


@pytest.mark.parametrize("seed", range(5))
def test_approximations_bound_the_plausibility(seed):
    mass = Mass(random_mass(np.random.default_rng(seed), range(5), sets=12), range(5))
    inner, outer, summed = ev.inner(mass, 3), ev.outer(mass, 3), ev.summation(mass, 3)
    assert max(len(other.focal) for other in (inner, outer, summed, ev.klx(mass, l=3))) <= 3
    for own in subsets(range(5)):
        least = min(outer.plausibility(own), summed.plausibility(own))
        assert inner.plausibility(own) - 1e-12 <= mass.plausibility(own) <= least + 1e-12


def test_whole_source_corrections():
    assert ev.undiscount(ev.discount(M, 0.7), 0.7).focal == pytest.approx(M.focal)
    assert ev.negate(M, 0.8)["elm", "ash"] == pytest.approx(0.12)
    assert ev.sincerity(M, 0.5, 0.2)[FRAME] == pytest.approx(0.35)
    partition = {"oak": 0.4, ("elm", "ash"): 0.7}
    assert ev.contextual_relevance(M, partition).focal == pytest.approx(ev.contextual_discount(M, partition).focal)


@pytest.mark.parametrize("kind", ["discount", "reinforce", "negate"])
def test_learned_contexts_minimise_the_error_of_the_corrected_contours(kind):
    rng = np.random.default_rng(0)
    masses, labels = [Mass(random_mass(rng, FRAME), FRAME) for _ in range(30)], rng.choice(FRAME, 30)
    contexts, contours = ev.fit_contextual(masses, labels, kind), np.array([mass.contour() for mass in masses])
    corrected = np.array([getattr(ev, f"contextual_{kind}")(mass, contexts).contour() for mass in masses])
    assert_allclose(corrected, corrected_contours(contours, np.array(list(contexts.values())), kind))
    truth = labels[:, None] == FRAME
    others = [((corrected_contours(contours, betas, kind) - truth) ** 2).sum() for betas in rng.random((50, 3))]
    assert ((corrected - truth) ** 2).sum() <= min(others)


def test_the_confusion_set_method_by_hand():
    confusion = ev.Confusion.of(["oak", "oak", "oak", "elm", "ash"], ["oak", "elm", "ash", "elm", "ash"], FRAME)
    assert_allclose(confusion.correct([[0.5, 0.3, 0.2], [0, 1, 0]]), [[0.3, 0.38, 0.32], [0, 1, 0]])
    assert_allclose(confusion.correct([1, 0, 0], beta="contextual"), 1 / 3)
    assert confusion.sincerity() == pytest.approx((0.2, 0))


def test_decisions_by_hand():
    torn = Mass({"ash": 0.35, ("oak", "elm"): 0.65}, FRAME)
    assert ev.top(torn) == ["ash", "oak", "elm"]
    assert ev.top(torn, 2, by="plausibility", ties=[0, 1, 0]) == ["elm", "oak"]
    assert (ev.best_act(torn, pessimism=1), ev.best_act(torn, pessimism=0)) == ("ash", "oak")
    assert ev.best_act(torn, {"fell": {"oak": 0, "elm": 0, "ash": 1}, "wait": dict.fromkeys(FRAME, 0.4)}) == "wait"
    assert (ev.interval_dominance(M), ev.weak_dominance(torn)) == (["oak"], FRAME)
    assert (ev.best_set(M), len(ev.best_set(torn))) == (["oak"], 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mass({"oak": 0.5, "elm": 0.4}), "sum to 0.9, not 1"),
        (lambda: Mass({"oak": 1.5, "elm": -0.5}), "mass of 'elm' is -0.5"),
        (lambda: Mass({"oak": np.nan}), "mass of 'oak' is nan"),
        (lambda: Mass({"oka": 1}, FRAME), "'oka', which is not a class.*Did you mean 'oak'"),
        (lambda: Mass({"oak": 1}, ["oak", "oak"]), "each only once"),
        (lambda: ev.combine([M, Mass({"oak": 1})]), "unequal frames: only one has 'ash', 'elm'"),
        (lambda: ev.combine([]), "at least one Mass"),
        (lambda: ev.combine([M, M], "pcr7"), "rule is 'pcr7'"),
        (lambda: ev.combine([M, M], "dempster", alpha=0.5), "has no alpha"),
        (lambda: ev.combine([M, M], alpha=2), "alpha is 2"),
        (lambda: ev.combine([M, ev.negate(M, 0.9)]), "Mass 1 is subnormal"),
        (lambda: ev.combine([M, Mass({"oak": 1}, FRAME)], "cautious"), "dogmatic"),
        (lambda: ev.combine([M, M], "bold"), "is normal"),
        (lambda: ev.undiscount(M, 0.5), "not a mass"),
        (lambda: ev.discount(M, 80), "beta is 80"),
        (lambda: ev.summation(M, 0), "k is 0"),
        (lambda: ev.combine_scores([[[0.5, 0.5], [0.5, 0.9]]]), "Source 1 in row 0"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
