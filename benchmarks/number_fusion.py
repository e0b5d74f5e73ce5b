"""`NumberFusion` against EMOS, the median and stacking, and the covariance term on a hydraulic rig."""

import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
from reporting import one_core_seconds, table
from scipy.optimize import minimize, nnls
from scipy.special import ndtr, ndtri
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tabular import read_table, source_of

import consilience as cs

LEVELS = np.arange(0.01, 1, 0.02)
# The lowest CRPS that any of twelve baselines reached on each table's test rows: clean, and with one source wrong.
BEST = {
    "air_co": (0.338, 0.378),
    "pm25": (0.696, 0.716),
    "pulse": (1.43, 1.51),
    "wearables": (2.32, 5.21),
    "srft": (1.81, 1.81),
    "m3": (9.31, 9.56),
    "emotion": (8.88, 9.41),
}
# A small table is repeated to about this many rows before its sources are corrupted.
CORRUPTED_ROWS = 1500
FEW_LABELS, DRAWS = 30, 5


def corrupted(X, count, rng, *, missing=False):
    """Give `count` of each row's present sources its reading from another row, or a missing value."""
    X, names = X.reset_index(drop=True), source_of(X)
    present = X.notna().T.groupby(names, sort=False).any().T
    ranks = np.where(present, rng.random(present.shape), 2).argsort(axis=1).argsort(axis=1)
    values = X.to_numpy(float, copy=True)
    for (name, reporting), rank in zip(present.items(), ranks.T, strict=True):
        hit = np.flatnonzero(reporting & (rank < count))
        others = X.loc[reporting, names == name].to_numpy()
        values[np.ix_(hit, names == name)] = np.nan if missing else rng.choice(others, len(hit))
    return pd.DataFrame(values, columns=X.columns)


def standardiser(X, y):
    """Return the function that standardises each source, gives it the label's sign, and imputes it."""
    mean, scale = X.mean(), X.std() * np.where(X.corrwith(pd.Series(y, X.index)) < 0, -1, 1)

    def standardised(rows):
        values = ((rows - mean) / scale.replace(0, np.nan)).to_numpy()
        middle = np.nan_to_num(np.nanmedian(values, axis=1))
        return np.where(np.isnan(values), middle[:, None], values), np.nan_to_num(np.nanvar(values, axis=1)), middle

    return standardised


def with_residuals(predict, X, y):
    residuals = np.quantile(y - predict(X), LEVELS)
    return lambda rows: predict(rows)[:, None] + residuals


def median(X, y):
    standardised = standardiser(X, y)
    line = np.polyfit(standardised(X)[2], y, 1)
    return with_residuals(lambda rows: np.polyval(line, standardised(rows)[2]), X, y)


def stacking(X, y):
    standardised = standardiser(X, y)
    values = standardised(X)[0]
    weights = nnls(values - values.mean(axis=0), y - y.mean())[0]
    return with_residuals(lambda rows: standardised(rows)[0] @ weights, X, y)


def emos(X, y):
    """Fit EMOS (Gneiting et al. 2005) by minimum CRPS: non-negative weights, and a variance linear in the spread."""
    standardised, target = standardiser(X, y), (y - y.mean()) / y.std()
    values, spread, _ = standardised(X)

    def loss(x):
        scale = np.sqrt(x[1] + x[2] * spread)
        z = (target - x[0] - values @ x[3:]) / scale
        by_mean, by_scale = 1 - 2 * ndtr(z), np.sqrt(2 / np.pi) * np.exp(-(z**2) / 2) - 1 / np.sqrt(np.pi)
        by_variance = by_scale / (2 * scale)
        slopes = [by_mean.sum(), by_variance.sum(), by_variance @ spread, *(by_mean @ values)]
        return scale @ (by_scale - z * by_mean), np.array(slopes)

    start = np.array([0, 0.1, 0.1, *[1 / X.shape[1]] * X.shape[1]])
    x = minimize(loss, start, jac=True, bounds=[(None, None), (1e-6, None), *[(0, None)] * (len(start) - 2)]).x

    def quantiles(rows):
        values, spread, _ = standardised(rows)
        return y.mean() + y.std() * (
            (x[0] + values @ x[3:])[:, None] + np.outer(np.sqrt(x[1] + x[2] * spread), ndtri(LEVELS))
        )

    return quantiles


def ours(X, y):
    fusion = cs.NumberFusion().fit(X, y)
    return lambda rows: fusion.quantiles(rows, LEVELS).to_numpy()


METHODS = {"EMOS": emos, "Median": median, "Stacking": stacking, "`NumberFusion`": ours}


def crps(quantiles, y):
    errors = y[:, None] - quantiles
    return 2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def geometric_mean(values):
    return np.exp(np.mean(np.log(values), axis=0))


def numbers(folder):
    rows, ratios, covered, unlabelled = {}, defaultdict(list), defaultdict(list), {}
    for name, (clean, wrong) in BEST.items():
        (X, y), (test, truth) = read_table(folder / f"{name}.csv.gz")
        rng = np.random.default_rng(0)
        again = np.tile(np.arange(len(truth)), max(CORRUPTED_ROWS // len(truth), 1))
        cases = {
            "Clean": (test, truth, clean),
            "One missing": (corrupted(test.iloc[again], 1, rng, missing=True), truth[again], clean),
            "One wrong": (corrupted(test.iloc[again], 1, rng), truth[again], wrong),
            "Two wrong": (corrupted(test.iloc[again], 2, rng), truth[again], wrong),
        }
        few = [np.sort(rng.choice(len(y), FEW_LABELS, replace=False)) for _ in range(DRAWS)]
        own = rows[f"`{name}`"] = {"Best baseline": f"{clean}, {wrong}"}
        for method, fit in METHODS.items():
            predict = fit(X, y)
            for case, (given, labels, best) in cases.items():
                quantiles = predict(given)
                ratios[case, method].append(crps(quantiles, labels) / best)
                if case == "Clean":
                    covered[method].append(np.mean((quantiles[:, 2] <= truth) & (truth <= quantiles[:, -3])))
            with_all_labels = crps(predict(test[::3]), truth[::3])
            scores = [crps(fit(X.iloc[at], y[at])(test[::3]), truth[::3]) / with_all_labels for at in few]
            ratios[f"{FEW_LABELS} labels", method].append(np.mean(scores) * ratios["Clean", method][-1])
            own[method] = f"{ratios['Clean', method][-1]:.2f}, {ratios['One wrong', method][-1]:.2f}"
        own["Its 90% coverage"] = f"{covered[method][-1]:.0%}"
        # The sensors of this table use other units than the label, so no method can predict it without labels.
        if name != "air_co":
            fusion = cs.NumberFusion().fit(X)
            unlabelled[name] = [
                np.abs(fusion.predict(given) - labels).mean() / np.abs(given.median(axis=1) - labels).mean()
                for given, labels, _ in (cases["Clean"], cases["One wrong"])
            ]
            own["No labels"] = "{:.2f}, {:.2f}".format(*unlabelled[name])
    means = defaultdict(dict)
    for (case, method), values in ratios.items():
        means[case][method] = f"{geometric_mean(values):.3f}"
    means["Coverage of 90% intervals"] = {method: f"{np.mean(values):.1%}" for method, values in covered.items()}
    for case, ratio in zip(("clean", "one wrong"), geometric_mean(list(unlabelled.values())), strict=True):
        means[f"No labels, {case}: absolute error over the plain median's"] = {"`NumberFusion`": f"{ratio:.3f}"}
    yield "numbers", table(rows, "Table")
    yield "numbers means", table(means, "Mean over the tables")


def speed(folder):
    rows = pd.read_csv(folder / "pulse.csv.gz")[:5000]
    X, y = rows.drop(columns=["label", "part"]), rows["label"]
    models = cs.NumberFusion().fit(X, y), HistGradientBoostingRegressor().fit(X, y)
    wrong = corrupted(X, 1, np.random.default_rng(0))
    jobs = {
        "Fit 5,000 rows of four sources": lambda model: model.fit(X, y),
        "Predict them": lambda model: model.predict(X),
        "Predict them, each with one source wrong": lambda model: model.predict(wrong),
        "Predict one row": lambda model: model.predict(X[:1]),
    }
    found = {}
    for name, job in jobs.items():
        taken, theirs = (one_core_seconds(lambda job=job, model=model: job(model)) for model in models)
        found[name] = {
            "Milliseconds": f"{1000 * taken:.1f}",
            "Speed-up over histogram boosting": f"{theirs / taken:.1f}×",
        }
    return table(found, "`NumberFusion`, on one core")


def hydraulic(folder):
    rows = pd.read_csv(folder / "cycles.csv.gz")
    X = rows.filter(like=".")
    found = defaultdict(lambda: defaultdict(list))
    for label in ("accumulator", "pump", "valve"):
        for fold in range(3):
            fit, rng = rows["fold"] != fold, np.random.default_rng(fold)
            given, y, groups = X[fit], rows[label][fit], rows["group"][fit]
            models = {
                "LDA": make_pipeline(StandardScaler(), LinearDiscriminantAnalysis()).fit(given, y),
                "`joint=False`": cs.BayesFusion(joint=False).fit(given, y, groups=groups),
                "`BayesFusion`": cs.BayesFusion().fit(given, y, groups=groups),
            }
            cases = {
                "Clean": X[~fit],
                "One missing": corrupted(X[~fit], 1, rng, missing=True),
                "One wrong": corrupted(X[~fit], 1, rng),
                "Two wrong": corrupted(X[~fit], 2, rng),
            }
            for method, model in models.items():
                for case, test in cases.items():
                    probability = model.predict_proba(test.fillna(given.mean()) if method == "LDA" else test)
                    right = model.classes_[probability.argmax(axis=1)] == rows[label][~fit]
                    found[f"`{label}`", method][case].extend(zip(right, probability.max(axis=1), strict=True))
    cells = {
        key: {case: "{:.1f} ({:.0f})".format(*100 * np.mean(pairs, axis=0)) for case, pairs in own.items()}
        for key, own in found.items()
    }
    return table(cells, "Accuracy (mean confidence), %", "")


def tables(data):
    warnings.simplefilter("ignore", RuntimeWarning)
    yield "numbers speed", speed(data / "numbers")
    yield from numbers(data / "numbers")
    yield "hydraulic", hydraulic(data / "hydraulic")
