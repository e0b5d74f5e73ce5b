"""Crowds and rules with no labels, beside a majority vote and crowd-kit's Dawid-Skene."""

import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from reporting import rounded, table

import consilience as cs
from consilience.models.crowds.rates import rates

SETS = ["CF", "MS", "SP", "ZC_all", "product", "face", "web", "trec", "bird", "rte"]
FURTHER_SETS = ["CF_amt", "adult"]
RULES = ["youtube_rules", "trec_rules"]
METHODS = "Majority", "crowd-kit", "consilience"
# Items, raters, answers an item, classes and trials.
SIMULATED = [(300, 5, 5, 2, 30), (400, 40, 4, 3, 10)]


def majority(answers):
    return pd.crosstab(answers["item"], answers["answer"], normalize="index")


def crowd_kit(answers):
    # It loads torch, which must not count towards our memory.
    from crowdkit.aggregation import DawidSkene

    return DawidSkene().fit_predict_proba(answers.set_axis(["task", "worker", "label"], axis=1))


def ours(answers):
    fusion = cs.BayesFusion().fit(answers)
    return pd.DataFrame(fusion.predict_proba(answers), answers["item"].unique(), fusion.classes_)


def scored(probabilities, truth):
    """Return the accuracy, with ties shared, and the mean confidence, in %."""
    probabilities = probabilities.loc[truth.index]
    values, right = probabilities.to_numpy(), probabilities.columns.to_numpy() == truth.to_numpy()[:, None]
    leaders = values == values.max(axis=1, keepdims=True)
    return 100 * np.mean((leaders & right).sum(axis=1) / leaders.sum(axis=1)), 100 * values.max(axis=1).mean()


def read(data, name):
    answers, truth = (pd.read_csv(data / "crowds" / f"{name}.{part}.csv.gz") for part in ("answers", "truth"))
    return answers[["item", "rater", "answer"]], truth.set_index("item")["label"]


def accuracy(data):
    found = {}
    for name in SETS + FURTHER_SETS:
        answers, truth = read(data, name)
        found[f"`{name}`"] = np.array([scored(method(answers), truth) for method in (majority, crowd_kit, ours)])
    further = {f"`{name}`": found.pop(f"`{name}`") for name in FURTHER_SETS}
    every = np.array(list(found.values()))
    rows = {name: cells(own) for name, own in (found | {"Mean": every.mean(axis=0)}).items()}
    gaps = np.abs(every[..., 1] - every[..., 0]).mean(axis=0)
    rows["Mean gap to confidence"] = {method: f"{gap:.1f}" for method, gap in zip(METHODS, gaps, strict=True)}
    rows |= {name: cells(own) for name, own in further.items()}
    return table(rows | {f"`{name}`": cells(rules(data, name)) for name in RULES}, "Set")


def cells(figures):
    return {method: f"{right:.1f} ({sure:.0f})" for method, (right, sure) in zip(METHODS, figures, strict=True)}


def rules(data, name):
    """We learn from the `fit` rows, as columns. crowd-kit cannot answer for new rows, so it sees them all."""
    rows = pd.read_csv(data / "league" / f"{name}.csv.gz")
    X, test = rows.drop(columns=["label", "part"]), rows["part"] == "test"
    votes = X.rename_axis("item").reset_index().melt("item", var_name="rater", value_name="answer").dropna()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fused = cs.BayesFusion().fit(X[~test]).infer(X[test])["probability"].to_pandas()
    return [scored(own, rows["label"][test]) for own in (majority(votes), crowd_kit(votes), fused)]


def cpu_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def peak_megabytes():
    """On Linux. Unlike `getrusage`, this does not inherit the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def large(count):
    """Five answers an item, four classes, and 50 answers a rater. Return the seconds and the process's peak in MB."""
    rng = np.random.default_rng(0)
    item, rater = np.arange(count) // 5, rng.integers(count // 50, size=count)
    right = rng.random(count) < rng.uniform(0.5, 0.9, count // 50)[rater]
    answer = np.where(right, rng.integers(4, size=count // 5)[item], rng.integers(4, size=count))
    answers = pd.DataFrame({"item": item, "rater": rater, "answer": answer})
    cs.BayesFusion().fit(answers[:1000])
    return cpu_seconds(lambda: cs.BayesFusion().fit(answers)), peak_megabytes()


def speed(data):
    answers = read(data, "trec")[0]
    own, peer = (min(cpu_seconds(lambda m=method: m(answers)) for _ in range(7)) for method in (ours, crowd_kit))
    rows = {"`trec`: fit and answer": {"CPU seconds": f"{own:.2f}", "Against crowd-kit": f"{rounded(peer / own)}×"}}
    for count in (250_000, 1_000_000):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            seconds, peak = pool.submit(large, count).result()
        rows[f"{count:,} answers, {count // 50:,} raters: fit"] = {
            "CPU seconds": f"{seconds:.1f}",
            "Peak MB": f"{peak:.0f}",
        }
    return table(rows, "")


def coverage(items, raters, each, classes, seed):
    """Draw a crowd from the Pyro model, and see how many of its rates the 90% intervals hold."""
    import pyro

    rng, item = np.random.default_rng(seed), np.repeat(np.arange(items), each)
    rater = np.concatenate([rng.choice(raters, each, replace=False) for _ in range(items)])
    pyro.set_rng_seed(seed)
    drawn = {name: value.numpy() for name, value in cs.RaterModel(item, rater, classes)().items()}
    answers = pd.DataFrame({"item": item, "rater": rater, "answer": drawn["answer"]})
    fusion = cs.BayesFusion().fit(answers)
    bounds, truth = (
        fusion.intervals(fusion.posterior(answers)).sortby("rater"),
        rates(drawn["confusion"], drawn["prevalence"]),
    )
    lower, upper = bounds.sel(bound="lower"), bounds.sel(bound="upper")
    names = "prevalence", "sensitivity", "specificity"
    return {name: float(((lower[name] <= truth[name]) & (truth[name] <= upper[name])).mean()) for name in names}


def intervals():
    rows = {}
    for *design, trials in SIMULATED:
        held = 100 * pd.DataFrame([coverage(*design, seed) for seed in range(trials)])
        name = "{} items, {} raters, {} answers an item, {} classes".format(*design)
        rows[name] = {f"`{rate}`": f"{own.mean():.0f} ± {own.sem():.0f}" for rate, own in held.items()}
    return table(rows, "")


def tables(data):
    return {"crowds": accuracy(data), "crowd speed": speed(data), "crowd intervals": intervals()}
