"""Learning from no labels, few labels or non-randomly selected labels, on ten tables, against three baselines."""

import numpy as np
import pandas as pd
from reporting import table
from scipy.special import entr
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from tabular import features, read_table, tables_in, tied_accuracy

import consilience as cs

# The correction's constants were chosen on the first five.
TABLES = ["relevance", "summeval", "blend", "rafdb", "youtube_rules"]
TABLES += ["relevant", "llmbar", "stars", "imdb", "sleep_dodh"]
RANDOM = {"None": 0, "20": 20, "50": 50, "200": 200}
CHOSEN = ["Flagged", "Disputed", "Least confident"]
ROWS, CHOSEN_ROWS, DRAWS = 2200, 200, 6
SAMPLES, TRIALS, RARE = (30, 100, 300), 60, 0.05


def read(data, name):
    """Return the sources and the labels. `relevant` is `relevance` binarised at grade 2."""
    if name == "relevant":
        X, y = read(data, "relevance")
        return (X >= 2).astype(float).mask(X.isna()), (y >= 2).astype(int)
    rows = pd.read_csv(next(data.glob(f"[lp]*/{name}.csv.gz")), low_memory=False)
    return rows.drop(columns=["label", "part"], errors="ignore"), rows["label"].to_numpy()


def drawn(X, y, seed):
    rows = np.random.default_rng(seed).permutation(len(y))[:ROWS]
    return X.iloc[rows].reset_index(drop=True), y[rows]


def fusion_for(name, X):
    return cs.BayesFusion({column: cs.Scores(positive=1) for column in X} if name == "blend" else None)


def vote_shares(name, X, classes):
    """Return the vote shares, smoothed by half a vote. For scores, return their mean."""
    if name == "blend":
        return np.column_stack([1 - X.mean(axis=1), X.mean(axis=1)])
    votes = X.loc[:, ~X.columns.str.endswith(".confidence")]
    counts = np.column_stack([(votes == label).sum(axis=1) for label in classes]) + 0.5 / len(classes)
    return counts / counts.sum(axis=1, keepdims=True)


def labelled_rows(kind, shares, unsure, seed):
    """Mark the rows that keep their label. `unsure` is the entropy under a fit with no labels."""
    order = np.random.default_rng(seed + 100).permutation(len(shares))
    if kind in RANDOM:
        rows = order[: RANDOM[kind]]
    elif kind == "Flagged":
        majority = shares.argmax(axis=1)[order]
        rows = order[majority != np.bincount(majority).argmax()][:CHOSEN_ROWS]
    elif kind == "Disputed":
        half = np.argsort(shares.max(axis=1)[order], kind="stable")[: len(order) // 2]
        rows = order[np.sort(half)][:CHOSEN_ROWS]
    else:
        rows = order[np.argsort(-unsure[order], kind="stable")][:CHOSEN_ROWS]
    return np.isin(np.arange(len(shares)), rows)


def only(y, labelled):
    return pd.Series(y, dtype=object).where(labelled, None)


def scored(probability, classes, y):
    """Return the accuracy in %, with ties shared, and the log loss."""
    truth = y[:, None] == classes
    return tied_accuracy(probability, truth), -np.log(np.maximum((probability * truth).sum(axis=1), 1e-6)).mean()


def stacked(X, y, labelled, classes):
    """Fit logistic regression to the labelled rows. A class that they lack gets a pseudo-count of half a row."""
    encoded = features(X, X)
    probability = np.full((len(y), len(classes)), 0.5 / labelled.sum())
    shown = np.isin(classes, y[labelled])
    if shown.sum() > 1:
        model = LogisticRegression(C=0.3, max_iter=300).fit(encoded[labelled], y[labelled])
        probability[:, shown] = model.predict_proba(encoded)
    else:
        probability[:, shown] = 1
    return probability / probability.sum(axis=1, keepdims=True)


def one_draw(name, X, y, seed):
    """Return the accuracy and the log loss on the rows without a label, by kind of labels and method."""
    classes = np.unique(y)
    X, y = drawn(X, y, seed)
    shares = vote_shares(name, X, classes)
    agreed = fusion_for(name, X).fit(X, classes=classes).predict_proba(X)
    figures = {}
    for kind in [*RANDOM, *CHOSEN]:
        labelled = labelled_rows(kind, shares, entr(agreed).sum(axis=1), seed)
        answers = {"Majority": shares, "consilience": agreed}
        if labelled.any():
            answers["consilience"] = fusion_for(name, X).fit(X, only(y, labelled), classes=classes).predict_proba(X)
            alone = fusion_for(name, X).fit(X[labelled], y[labelled], classes=classes)
            answers |= {"Stacking": stacked(X, y, labelled, classes), "Labelled rows only": alone.predict_proba(X)}
        for method, probability in answers.items():
            figures[name, seed, kind, method] = scored(probability[~labelled], classes, y[~labelled])
    return figures


def unlabelled_gain(parts, count, seed):
    """Return the points of test accuracy that 2,000 unlabelled rows add to `count` labelled ones."""
    (X, y), (test, truth) = parts
    rows = np.random.default_rng(seed).permutation(len(y))[: count + 2000]
    X, y = X.iloc[rows].reset_index(drop=True), y[rows]
    classes = np.unique(y)
    alone = cs.BayesFusion().fit(X[:count], y[:count], classes=classes)
    beside = cs.BayesFusion().fit(X, only(y, np.arange(len(y)) < count), classes=classes)
    return 100 * (beside.score(test, truth) - alone.score(test, truth))


def accuracy(data):
    figures = {}
    for name in TABLES:
        X, y = read(data, name)
        for seed in range(DRAWS):
            figures |= one_draw(name, X, y, seed)
    by_table = pd.DataFrame(figures).T.groupby(level=[2, 3, 0], sort=False).mean()
    means, leads = {}, {f"`{name}`": {} for name in TABLES}
    for kind in [*RANDOM, *CHOSEN]:
        own = by_table.loc[kind].groupby(level=0, sort=False).mean()
        means[kind] = {method: f"{right:.1f} ({loss:.2f})" for method, (right, loss) in own.iterrows()}
        for name, lead in (by_table.loc[kind].loc["consilience"][0] - by_table.loc[kind].loc["Majority"][0]).items():
            leads[f"`{name}`"][kind] = f"{lead:+z.1f}"
    methods = ["Majority", "Stacking", "Labelled rows only", "consilience"]
    yield "labels", table(means, "Labels")[methods]
    yield "labels by table", table(leads, "Table")


def unlabelled_rows(data):
    rows = {}
    for name, path in tables_in(data / "league").items():
        parts = read_table(path)
        gains = {count: [unlabelled_gain(parts, count, seed) for seed in range(DRAWS)] for count in (20, 50, 200)}
        cells = {f"{count} labels": f"{np.mean(own):+z.1f}" for count, own in gains.items()}
        rows[f"`{name}`"] = cells
    return table(rows, "Table")


def intervals_of(name, X, y):
    """Yield, for each trial and class, whether the interval covers the true prevalence, and two widths."""
    classes, counts = np.unique(y, return_counts=True)
    # The interval does not depend on the labels that the fusion learned from, so one fit serves for all trials.
    fusion = fusion_for(name, X).fit(X[:ROWS], classes=classes)
    for trial, count in np.ndindex(TRIALS, len(SAMPLES)):
        count = SAMPLES[count]
        rows = np.random.default_rng([trial, count]).integers(len(y), size=ROWS)
        labels = only(y[rows], np.arange(ROWS) < count)
        found = fusion.prevalence(X.iloc[rows].reset_index(drop=True), labels).to_numpy()
        for label, share, (lower, _, upper) in zip(classes, counts / len(y), found, strict=True):
            alone = binomtest(int((y[rows[:count]] == label).sum()), count).proportion_ci(0.9, "wilson")
            yield name, count, share < RARE, lower <= share <= upper, upper - lower, alone.high - alone.low


def prevalence(data):
    trials = [trial for name in TABLES for trial in intervals_of(name, *read(data, name))]
    trials = pd.DataFrame(trials, columns=["table", "labels", "rare", "held", "width", "alone"])
    rows = {}
    for count, own in trials.groupby("labels"):
        by_table = own.dropna().groupby("table").mean()
        rows[str(count)] = {
            "Coverage, %": f"{100 * own.groupby('table')['held'].mean().mean():.1f}",
            "Coverage of classes under 5%": f"{100 * own['held'][own['rare']].mean():.1f}",
            "No interval, %": f"{100 * own['width'].isna().mean():.1f}",
            "Width, relative to Wilson's interval": f"{(by_table['width'] / by_table['alone']).mean():.2f}",
        }
    return table(rows, "Labels")


def tables(data):
    yield from accuracy(data)
    yield "unlabelled rows", unlabelled_rows(data)
    yield "prevalence", prevalence(data)
