"""Plans that ask only the sources that are worth their price."""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from command_line import refusal, said, write
from numpy.testing import assert_allclose, assert_array_equal
from samples import forest, independent, votes

import consilience as cs

SKILLS, PRICES = {"cheap": 0.75, "fair": 0.85, "dear": 0.95}, {"cheap": 1, "fair": 3, "dear": 10}


def voters(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=rows)
    return pd.DataFrame({name: votes(rng, y, 2, skill) for name, skill in SKILLS.items()}), y


def scored(rows, seed):
    X, y = independent(rows, 3, strength=1.2, seed=seed)
    return dict(zip(PRICES, X.values(), strict=True)), y


@pytest.fixture(scope="module")
def fusion():
    return cs.BayesFusion().fit(*scored(4000, 0))


new, truth = scored(4000, 1)


@pytest.mark.parametrize("mistake", [10, 40, 300])
def test_the_plan_is_close_to_the_optimum_by_enumeration(mistake):
    @cache
    def best(asked, yes, no):
        """The least expected cost, times the chance of what was seen: `yes` if the class is 1, and `no` if it is 0."""
        costs = [mistake * min(yes, no)]
        for name, skill in SKILLS.items():
            if name not in asked:
                later = [best(asked | {name}, yes * p, no * (1 - p)) for p in (skill, 1 - skill)]
                costs.append(PRICES[name] * (yes + no) + sum(later))
        return min(costs)

    X, y = voters(20_000, 1)
    result = cs.BayesFusion().fit(*voters(6000, 0)).plan(PRICES, error_cost=mistake).run(X)
    assert (result["spent"] + mistake * (result["decision"] != y)).mean() < 1.06 * best(frozenset(), 0.5, 0.5)


@pytest.mark.parametrize("budget", [1.5, 3, 6])
def test_the_budget_is_kept_and_beats_any_fixed_subset(fusion, budget):
    plan = fusion.plan(PRICES, budget=budget)
    result = plan.run(new)
    assert result["spent"].mean() == pytest.approx(budget, rel=0.06)
    fixed = fusion.score({name: new[name] for name in ["cheap", "fair"][: 1 + (budget > 4)]}, truth)
    assert (result["decision"] == truth).mean() > fixed + 0.02
    assert plan.expected_accuracy == pytest.approx(np.mean(result["decision"].values == truth), abs=0.025)


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_a_live_system_does_what_a_replay_does_and_a_saved_plan_too(engine, tmp_path):
    plan = engine().fit(*forest(600, missing=0.1)).plan({"camera": 2, "margin": 1, ("ranger", "height"): 1}, budget=2.5)
    full = cs.table(forest(60, seed=1, missing=0.2)[0])
    sources, result = full.columns.str.split(".").str[0], plan.run(full)
    asked = pd.DataFrame(False, full.index, sources.unique())
    while any(wanted := plan.next(full.where(asked[sources].to_numpy()), asked)):
        assert not (asked.to_numpy() & (wanted[:, None] == asked.columns.to_numpy())).any()
        asked |= wanted[:, None] == asked.columns.to_numpy()
    assert_array_equal(result["asked"], asked)
    assert (result["asked"] & ~result["present"]).any()
    assert_allclose(result["spent"], 2 * asked["camera"] + asked["margin"] + (asked["ranger"] | asked["height"]))
    assert plan.next({}).tolist() == plan.next({"height": None}).tolist()
    cs.save(plan, tmp_path / "plan.nc")
    xr.testing.assert_identical(cs.load(tmp_path / "plan.nc").run(full), result)
    xr.testing.assert_identical(cs.load(tmp_path / "plan.nc").curve(), plan.curve())


def test_a_function_is_called_only_for_rows_that_need_it_and_a_failure_loses_no_other(fusion):
    plan, calls = fusion.plan(PRICES, budget=5), []
    expected = plan.run(new)
    needed = np.flatnonzero(expected["asked"].sel(source="dear"))

    def dear(rows):
        calls.append(rows)
        return new["dear"][rows]

    def flaky(rows):
        if needed[3] in rows:
            raise TimeoutError("no answer")
        return pd.DataFrame(new["dear"][rows], rows)[::-1]

    xr.testing.assert_allclose(plan.run(new | {"dear": dear}, batch_size=100), expected)
    assert_array_equal(np.sort(np.concatenate(calls)), needed)
    assert max(map(len, calls)) == 100
    with pytest.warns(UserWarning, match="'dear' failed in 1 row.*TimeoutError: no answer"):
        result = plan.run({name: values.__getitem__ for name, values in new.items()} | {"dear": flaky}, index=4000)
    assert np.flatnonzero(result["failed"].any("source")).tolist() == [needed[3]]
    assert result["spent"][needed[3]] >= 10
    assert_allclose(
        result["probability"].drop_isel(sample=needed[3]), expected["probability"].drop_isel(sample=needed[3])
    )


def test_readings_and_flags_with_an_index_go_to_their_own_rows(fusion):
    plan, dear = fusion.plan(PRICES, budget=5), pd.DataFrame(new["dear"]).rename_axis("id")
    result = plan.run(new | {"dear": lambda rows: dear.iloc[rows[::-1]]})
    assert_allclose(result["probability"], plan.run(new)["probability"])
    known = {name: pd.DataFrame(new[name][:200]) for name in ("cheap", "fair")}
    asked = pd.DataFrame({"dear": np.arange(200) < 100})
    assert "dear" in plan.next(known)[:100]
    assert_array_equal(plan.next(known, asked[::-1]), plan.next(known, asked))


def test_a_field_that_the_first_batch_lacks_is_kept():
    rng = np.random.default_rng(0)
    truth, confidence = rng.integers(2, size=400), rng.random(400)
    said = pd.DataFrame({"answer": np.where(rng.random(400) < confidence, truth, 0), "confidence": confidence})
    said.loc[:9, "confidence"] = np.nan
    plan = cs.BayesFusion().fit({"model": said}, truth).plan({"model": 1}, error_cost=1000)
    result = plan.run({"model": lambda rows: said.loc[rows].dropna(axis=1)}, index=said.index, batch_size=10)
    assert_allclose(result["probability"], plan.run({"model": said})["probability"])


def test_among_dozens_it_buys_two_that_help_only_together_and_no_copy():
    def draw(rows, seed):
        rng = np.random.default_rng(seed)
        a, b = rng.integers(2, size=(2, rows))
        weak = votes(rng, a ^ b, 2, 0.7)
        noise = {f"noise{i}": rng.integers(2, size=rows) for i in range(20)}
        return noise | {"a": a, "b": b, "weak": weak, "copy": weak}, a ^ b

    (X, y), (rows, truth) = draw(1500, 0), draw(500, 1)
    fusion = cs.BayesFusion(structure=[("a", "b")]).fit(X, y)
    result = fusion.plan(dict.fromkeys(X, 1), error_cost=50).run(rows)
    assert (result["decision"] == truth).all()
    assert result["spent"].mean() < 2.1
    result = fusion.plan(dict.fromkeys(X, 1) | {"a": 99}, error_cost=50).run(rows)
    assert result["asked"].sel(source=["weak", "copy"]).sum("source").mean() == pytest.approx(1, abs=0.05)


def test_free_sources_are_always_asked_and_dear_mistakes_are_avoided(fusion):
    result = fusion.plan({"dear": 10}, budget=0).run(new)
    assert result["asked"].mean("sample").values.tolist() == [1, 1, 0]
    plain, careful = (fusion.plan(PRICES, error_cost=cost).run(new) for cost in (20, {0: 200, 1: 20, 2: 20}))
    assert (careful["decision"] == 0)[truth == 0].mean() > (plain["decision"] == 0)[truth == 0].mean() + 0.1


def test_the_curve_rises_from_nothing_to_the_whole_fusion(fusion):
    curve = fusion.plan(PRICES, budget=3).curve()
    assert curve["spent"][0] == 0
    assert (curve["accuracy"].diff("point") > -0.01).all()
    assert curve["accuracy"][-1] == pytest.approx(fusion.score(new, truth), abs=0.02)
    assert_allclose(curve["accuracy_alone"], fusion.summary()["accuracy"], atol=0.01)
    assert curve["price"].values.tolist() == [1, 3, 10]


@pytest.mark.parametrize(
    ("prices", "options", "message"),
    [
        (PRICES, {}, "Give a budget"),
        (PRICES, {"budget": -1}, "budget is -1"),
        (PRICES, {"error_cost": np.nan}, "error_cost is nan"),
        ({"deer": 1}, {"budget": 1}, "'deer', which is not a source"),
        ({"dear": "ten"}, {"budget": 1}, "price of 'dear' is 'ten'"),
    ],
)
def test_bad_requests_are_named(fusion, prices, options, message):
    with pytest.raises(ValueError, match=message):
        fusion.plan(prices, **options)


def test_a_fusion_without_labels_cannot_plan():
    with pytest.raises(ValueError, match="learned from labelled rows"):
        cs.BayesFusion().fit(voters(300, 0)[0]).plan(PRICES, budget=2)


def test_evaluate_puts_the_prices_in_its_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = voters(1500, 0)
    X.assign(dear=votes(np.random.default_rng(1), y, 2, 0.86), truth=y).to_csv("votes.csv", index=False)
    write("Our prices\nSource;Price\nCHEAP;0,5\nfair;1\n\ndear;10\ncheap + fair;0,25\n", "prices.csv")
    command = "evaluate votes.csv --target truth --engine bayes --folds 2 --prices prices.csv -o report"
    assert re.search(r"comes within 0.3 points of its best accuracy at \d+% of the price", said(command))
    assert pd.read_csv("report/report-spending.csv")["mean price"].max() <= 11.75
    assert "worth their price" in (tmp_path / "report" / "report.html").read_text(encoding="utf-8")
    write("source,price\ndeer,1\n", "prices.csv")
    assert "row 2: 'deer' is not among the sources" in refusal(command)
