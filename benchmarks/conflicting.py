"""The conflicting-views test of the multi-view learning literature, with default `Features` sources."""

import numpy as np
from multiview import read_views, rows_of
from reporting import table
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale

import consilience as cs

SEEDS = 10
# Duan et al., ICML 2025.
FUML = {"mfeat": {"Clean": "99.20", "Conflicting": "98.78"}, "leaves100": {"Clean": "99.78", "Conflicting": "94.44"}}


def conflicting(views, y, rng):
    """Give 40% of the rows one view of an example of the next class, and 10% noise in some but not all views."""
    corrupted, names = {name: values.copy() for name, values in views.items()}, list(views)
    for row in rng.choice(len(y), int(0.4 * len(y)), replace=False):
        name, donors = rng.choice(names), np.flatnonzero(y == (y[row] + 1) % (y.max() + 1))
        corrupted[name][row] = views[name][rng.choice(donors)]
    for row in rng.choice(len(y), int(0.1 * len(y)), replace=False):
        for name in rng.choice(names, rng.integers(1, len(names)), replace=False):
            corrupted[name][row] += rng.normal(0, 0.5, views[name].shape[1])
    return corrupted


def trial(views, y, seed):
    train, test = train_test_split(np.arange(len(y)), test_size=0.2, stratify=y, random_state=seed)
    clean = rows_of(views, test)
    corrupted = conflicting(clean, y[test], np.random.default_rng(seed))
    fusion = cs.BayesFusion({name: cs.Features() for name in views}).fit(rows_of(views, train), y[train])
    return [100 * fusion.score(given, y[test]) for given in (clean, corrupted)]


def tables(data):
    rows = {}
    for name, published in FUML.items():
        views, y = read_views(data / name)
        views = {view: minmax_scale(values) for view, values in views.items()}
        scores = np.array([trial(views, y, seed) for seed in range(SEEDS)])
        ours = {c: f"{own.mean():.2f} ± {own.std():.2f}" for c, own in zip(published, scores.T, strict=True)}
        rows[f"`{name}`", "`BayesFusion`"], rows[f"`{name}`", "FUML, as published"] = ours, published
    yield "conflicting", table(rows, "Top-1 %", "")
