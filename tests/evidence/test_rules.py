"""The rules and the batched kernels against the definitions, and the laws that they must obey."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from plain_rules import VARIANTS, plain, random_mass

from consilience import evidence as ev

FRAME = list("abcd")


def assert_same(found, expected):
    for own in {*found, *expected}:
        assert found.get(own, 0) == pytest.approx(expected.get(own, 0), abs=1e-10), own


@pytest.mark.parametrize(("rule", "options"), VARIANTS)
def test_a_rule_follows_its_definition_sums_to_one_and_ignores_order(rule, options):
    rng = np.random.default_rng(0)
    also = [frozenset()] if rule == "bold" else [frozenset(FRAME)]
    for sources in (1, 2, 3, 3, 4):
        focals = [random_mass(rng, FRAME, also=also) for _ in range(sources)]
        fused = ev.combine([ev.Mass(focal, FRAME) for focal in focals], rule, **options).focal
        assert_same(fused, plain(focals, FRAME, rule, **options))
        assert sum(fused.values()) == pytest.approx(1)
        turned = [ev.Mass(focal, rng.permutation(FRAME)) for focal in reversed(focals)]
        assert_same(ev.combine(turned, rule, **options).focal, fused)


@pytest.mark.parametrize("seed", range(5))
def test_dpcr_lies_between_pcr6_and_dubois_prade(seed):
    rng = np.random.default_rng(seed)
    masses, alpha = [ev.Mass(random_mass(rng, FRAME), FRAME) for _ in range(3)], rng.random()
    pcr6, unions = ev.combine(masses, "pcr6"), ev.combine(masses, "dubois_prade")
    mixture = {own: alpha * pcr6[own] + (1 - alpha) * unions[own] for own in {*pcr6.focal, *unions.focal}}
    assert_same(ev.combine(masses, "dpcr", alpha=alpha).focal, mixture)


def test_on_two_sources_the_default_dpcr_is_dubois_and_prades_rule():
    rng = np.random.default_rng(0)
    masses = [ev.Mass(random_mass(rng, FRAME, also=[frozenset(label)]), FRAME) for label in "ab"]
    assert_same(ev.combine(masses).focal, ev.combine(masses, "dubois_prade").focal)


def check_batch(rng, classes, sources, rule, options, construction="inverse_pignistic", approximation="summation", k=3):
    # Vote shares bring ties and zeros.
    p = np.array([rng.multinomial(12, row) for row in rng.dirichlet(np.ones(classes) / 2, 6 * sources)]) / 12
    p = np.where(rng.random((6, sources, 1)) < 0.2, np.nan, p.reshape(6, sources, classes))
    betas, frame = rng.choice([1, 0.9, 0.5], (6, sources)), range(classes)
    settings = {"construction": construction, "approximation": approximation, "k": k}
    result = ev.combine_scores(p, rule=rule, reliability=betas, **settings, **options)
    for row in range(6):
        focals = []
        for own, beta in zip(p[row], betas[row], strict=True):
            if not np.isnan(own[0]):
                mass = ev.discount(ev.from_probabilities(own, construction=construction), 1 if rule == "bold" else beta)
                mass = ev.klx(mass, l=k) if approximation == "klx" else getattr(ev, approximation)(mass, k)
                mass = ev.discount(mass.normalised(), 1 - 1e-6 * (rule == "cautious"))
                doubt = max(1 - beta, 1e-6) * (rule == "bold")
                focals.append(
                    {s: v * (1 - doubt) for s, v in mass.focal.items()} | ({frozenset(): doubt} if doubt else {})
                )
        fused = plain(focals, frame, rule, **options) if focals else {}
        fused = {own: value for own, value in fused.items() if own and value}
        assert result["total_conflict"][row] == (bool(focals) and not fused)
        fused = fused or {frozenset(frame): 1}
        for name, part in [
            ("probability", lambda s: 1 / len(s)),
            ("plausibility", lambda s: 1),
            ("belief", lambda s: len(s) == 1),
        ]:
            expected = [
                sum(v * part(s) for s, v in fused.items() if label in s) / sum(fused.values()) for label in frame
            ]
            assert_allclose(result[name][row], expected, atol=1e-7 if rule in ("cautious", "bold") else 1e-12)


@pytest.mark.filterwarnings("ignore:The sources are in total conflict")
@pytest.mark.parametrize("construction", ["inverse_pignistic", "bayesian"])
@pytest.mark.parametrize(("rule", "options"), VARIANTS)
def test_a_batch_matches_the_definition(rule, options, construction, both_paths):
    rng = np.random.default_rng(0)
    for classes, sources in [(2, 4), (5, 3), (4, 1), (5, 2)] + [(70, 3)] * (rule not in ("cautious", "bold")):
        check_batch(rng, classes, sources, rule, options, construction)


@pytest.mark.parametrize("construction", ["inverse_pignistic", "ratio", "cumulative"])
@pytest.mark.parametrize("approximation", ["summation", "klx", "inner", "outer"])
def test_batched_masses_match_those_built_one_at_a_time(construction, approximation, both_paths):
    for k in (1, 2, 4, 20):
        check_batch(np.random.default_rng(k), 8, 2, "pcr6", {}, construction, approximation, k)


@pytest.mark.filterwarnings("ignore:The sources are in total conflict")
def test_dempster_folds_many_sources(both_paths):
    check_batch(np.random.default_rng(0), 3, 8, "dempster", {})
    p = np.array([[[0.9, 0.1]] * 1000 + [[0.1, 0.9]] * 1001])
    assert_allclose(ev.combine_scores(p, rule="dempster")["probability"], [[1 / 6, 5 / 6]])
    assert_allclose(ev.combine(map(ev.from_probabilities, p[0]), "dempster").pignistic(), [1 / 6, 5 / 6])


def test_a_thousand_classes_in_many_chunks(small_chunks, both_paths):
    p = np.random.default_rng(0).dirichlet(np.ones(1000) / 50, (5, 3))
    expected = ev.combine([ev.summation(ev.from_probabilities(own)) for own in p[4]]).pignistic()
    assert_allclose(ev.combine_scores(p)["probability"][4], expected, atol=1e-12)


def test_total_conflict_is_an_error_alone_and_a_flag_in_a_batch(both_paths):
    with pytest.raises(ev.TotalConflictError, match="total conflict"):
        ev.combine([ev.Mass({"a": 1}, FRAME), ev.Mass({"b": 1}, FRAME)], "dempster")
    with pytest.warns(UserWarning, match=r"total conflict in 1 row \(first: 0\)"):
        result = ev.combine_scores([[[1, 0], [0, 1]], [[1, 0], [0.5, 0.5]]], rule="dempster")
    assert_allclose(result["probability"], [[0.5, 0.5], [1, 0]])
    assert result["total_conflict"].values.tolist() == [True, False]


@pytest.mark.parametrize(
    ("sources", "classes", "rule"),
    [(3, 72, "dpcr"), (16, 6, "dempster"), (39, 2, "dempster"), (16, 100, "dempster_contour")],
)
def test_auto_takes_the_best_rule_that_fits(sources, classes, rule):
    assert ev.combine_scores(np.full((1, sources, classes), 1 / classes)).attrs["rule"] == rule


def test_too_much_work_is_refused_with_its_size_and_the_alternatives():
    with pytest.raises(ValueError, match=r"1,771,561 combinations.*100,000.*'dempster' or 'dempster_contour'"):
        ev.combine_scores(np.full((1, 6, 10), 0.1), rule="dpcr")
    with pytest.raises(ValueError, match=r"100,000,000 combinations.*summation"):
        ev.combine([ev.from_probabilities(np.arange(1, 11) / 55)] * 8, "pcr6")


@pytest.mark.filterwarnings("ignore:The sources are in total conflict")
@pytest.mark.parametrize("construction", ["inverse_pignistic", "ratio", "cumulative", "bayesian"])
def test_the_contour_rule_is_dempsters_plausibility_transform_within_bounds_that_hold(construction, both_paths):
    rng = np.random.default_rng(0)
    p, betas = rng.dirichlet(np.ones(5) / 2, (20, 4)), rng.choice([1, 0.9, 0.5], (20, 4))
    p[rng.random((20, 4)) < 0.3], p[0], p[1], betas[1] = np.nan, np.nan, np.eye(5)[:4], 1
    settings = {"reliability": betas, "construction": construction, "approximation": None}
    quick, exact = (ev.combine_scores(p, rule=rule, **settings) for rule in ("dempster_contour", "dempster"))
    assert_allclose(quick["probability"], exact["plausibility"] / exact["plausibility"].sum("label"), atol=1e-12)
    assert (quick["belief"] <= exact["belief"] + 1e-12).all()
    assert (quick["plausibility"] >= exact["plausibility"] - 1e-12).all()
    assert quick["belief"].max() > 0.5
    assert quick["total_conflict"].values.tolist() == [False, True] + [False] * 18


def test_the_contour_rule_takes_any_number_of_sources_and_classes():
    p = np.random.default_rng(0).dirichlet(np.ones(200), (1, 400))
    logs = np.log(p[0]).sum(axis=0)
    expected = np.exp(logs - np.logaddexp.reduce(logs))
    assert_allclose(ev.combine_scores(p, construction="ratio")["probability"][0], expected, rtol=1e-8)
    masses = [ev.from_probabilities(own[:3] / own[:3].sum()) for own in p[0, :5]]
    assert_allclose(
        ev.combine(masses, "dempster_contour").pignistic(), ev.combine(masses, "dempster").plausibility_transform()
    )


def test_labelled_scores_are_read_by_name():
    scores = xr.DataArray([[[0.9, 0.1], [0.8, 0.2]]], {"label": ["elm", "oak"]}, ("sample", "source", "label"))
    expected = ev.combine_scores(scores.values, ["elm", "oak"])
    xr.testing.assert_allclose(ev.combine_scores(scores.transpose("sample", "label", "source")), expected)
    xr.testing.assert_allclose(ev.combine_scores(scores, ["oak", "elm"]), expected.sel(label=["oak", "elm"]))
