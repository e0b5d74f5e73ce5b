"""Crowds and labelling rules without labels, against majority vote and crowd-kit's Dawid-Skene."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from reporting import rounded, table, timed
from tabular import tied_accuracy

import consilience as cs

SETS = ["CF", "MS", "SP", "ZC_all", "product", "face", "web", "trec", "bird", "rte"]
FURTHER_SETS = ["CF_amt", "adult"]
RULES = ["youtube_rules", "trec_rules"]
METHODS = "Majority", "crowd-kit", "consilience"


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
    return tied_accuracy(values, right), 100 * values.max(axis=1).mean()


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
    rows["Mean absolute miscalibration"] = {method: f"{gap:.1f}" for method, gap in zip(METHODS, gaps, strict=True)}
    rows |= {name: cells(own) for name, own in further.items()}
    return table(rows | {f"`{name}`": cells(rules(data, name)) for name in RULES}, "Set")


def cells(figures):
    return {method: f"{right:.1f} ({sure:.0f})" for method, (right, sure) in zip(METHODS, figures, strict=True)}


def rules(data, name):
    """The fusion learns from the `fit` rows. crowd-kit cannot predict new rows, so it is given all rows."""
    rows = pd.read_csv(data / "league" / f"{name}.csv.gz")
    X, test = rows.drop(columns=["label", "part"]), rows["part"] == "test"
    votes = X.rename_axis("item").reset_index().melt("item", var_name="rater", value_name="answer").dropna()
    fused = cs.BayesFusion().fit(X[~test]).infer(X[test])["probability"].to_pandas()
    return [scored(own, rows["label"][test]) for own in (majority(votes), crowd_kit(votes), fused)]


def peak_megabytes():
    """Return this process's peak memory. Unlike `getrusage`, this excludes the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def large(count):
    """Fit a crowd with 4 classes, 5 answers per item and 50 per rater. Return the seconds and the peak MB."""
    rng = np.random.default_rng(0)
    item, rater = np.arange(count) // 5, rng.integers(count // 50, size=count)
    right = rng.random(count) < rng.uniform(0.5, 0.9, count // 50)[rater]
    answer = np.where(right, rng.integers(4, size=count // 5)[item], rng.integers(4, size=count))
    answers = pd.DataFrame({"item": item, "rater": rater, "answer": answer})
    cs.BayesFusion().fit(answers[:1000])
    return timed(cs.BayesFusion().fit, answers)[1], peak_megabytes()


def speed(data):
    answers = read(data, "trec")[0]
    own, peer = (min(timed(method, answers)[1] for _ in range(7)) for method in (ours, crowd_kit))
    rows = {
        "`trec`: fit and predict": {"CPU seconds": f"{own:.2f}", "Speed-up over crowd-kit": f"{rounded(peer / own)}×"}
    }
    for count in (250_000, 1_000_000):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            seconds, peak = pool.submit(large, count).result()
        rows[f"{count:,} answers, {count // 50:,} raters: fit"] = {
            "CPU seconds": f"{seconds:.1f}",
            "Peak MB": f"{peak:.0f}",
        }
    return table(rows, "")


def tables(data):
    yield "crowds", accuracy(data)
    yield "crowd speed", speed(data)
