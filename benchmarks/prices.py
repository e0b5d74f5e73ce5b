"""Plans against the best fixed subset and a cascade. All three are fitted to the budget on the `fit` rows."""

from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
from reporting import one_core_seconds, table, timed
from tabular import of_sources, read_table

import consilience as cs

FRUGAL_ML = {3: 69.6, 5: 72.6, 10: 76.1, 15: 77.7}
# With more than this many sources, the fixed subset is found by forward selection.
ENUMERATED = 5


def accuracy(fusion, X, y, names):
    return fusion.score(of_sources(X, names), y) if names else np.mean(y == fusion.classes_[fusion.prior_.argmax()])


def fixed_subset(fusion, prices, budget, fit, test):
    def best(subsets):
        affordable = [list(names) for names in subsets if prices[list(names)].sum() <= budget]
        return max(affordable, key=partial(accuracy, fusion, *fit))

    if len(prices) <= ENUMERATED:
        chosen = best(names for size in range(len(prices) + 1) for names in combinations(prices.index, size))
    else:
        chosen, before = [], None
        while chosen != before:
            before, chosen = chosen, best([chosen, *([*chosen, name] for name in prices.index.drop(chosen))])
    return accuracy(fusion, *test, chosen), prices[chosen].sum()


def cascade(fusion, prices, budget, fit, test):
    prices = prices.sort_values(kind="stable")

    def stages(X):
        return np.array([fusion.predict_proba(of_sources(X, prices.index[: at + 1])) for at in range(len(prices))])

    def follow(probabilities, level):
        confident = probabilities.max(axis=2) >= level
        confident[-1] = True
        stop = confident.argmax(axis=0)
        return probabilities[stop, np.arange(len(stop))].argmax(axis=1), prices.cumsum().to_numpy()[stop].mean()

    known = stages(fit[0])
    levels = np.quantile(known.max(axis=2), np.linspace(0, 1, 400))
    decided, spent = follow(stages(test[0]), max([0, *(at for at in levels if follow(known, at)[1] <= budget)]))
    return np.mean(fusion.classes_[decided] == test[1]), spent


def cell(right, spent):
    return f"{100 * right:.1f} at {spent:.2f}"


def tables(data):
    rows, times = {}, {}
    for task, listed in pd.read_csv(data / "league" / "prices.csv").groupby("task", sort=False):
        prices, (fit, test) = listed.set_index("source")["price"], read_table(data / "league" / f"{task}.csv.gz")
        cs.BayesFusion().fit(fit[0][:200], fit[1][:200])
        fusion, fitting = timed(cs.BayesFusion().fit, *fit)
        if task == "thyroid":
            goal, budgets = cell(fusion.score(*test), prices.sum()), [prices.sum() / 2]
        else:
            single = max(prices.index, key=lambda name: accuracy(fusion, *test, [name]))
            goal, budgets = cell(accuracy(fusion, *test, [single]), prices[single]), [0.6 * prices[single]]
        for budget in [*budgets, *FRUGAL_ML] if task == "rafdb" else budgets:
            plan, planning = timed(partial(fusion.plan, prices, budget=budget))
            result = plan.run(test[0])
            rows[f"`{task}`", f"{budget:.3g}"] = {
                "Plan": cell(np.mean(result["decision"].to_numpy() == test[1]), result["spent"].mean().item()),
                "Fixed subset": cell(*fixed_subset(fusion, prices, budget, fit, test)),
                "Cascade": cell(*cascade(fusion, prices, budget, fit, test)),
                "Reference": f"FrugalML: {FRUGAL_ML[budget]}"
                if budget not in budgets
                else f"{'All tests' if task == 'thyroid' else 'Best service'}: {goal}",
            }
        row = of_sources(test[0][:1], [prices.idxmin()])
        one_row = [one_core_seconds(partial(call, row), 50) for call in (plan.next, fusion.predict_proba)]
        times[f"`{task}`"] = {
            "Planning, relative to `fit`": f"{planning / fitting:.2f}×",
            "`next` on one row, relative to `predict_proba`": f"{one_row[0] / one_row[1]:.1f}×",
        }
    yield "prices", table(rows, "Task", "Budget")
    yield "plan times", table(times, "Time")
