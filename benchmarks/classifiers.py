"""Candidates for the default classifier of `Features`: the fusion's accuracy, fitting time and size with each."""

import pickle

import numpy as np
from multiview import corrupt, read_views, rows_of
from reporting import table, timed
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import consilience as cs

CANDIDATES = {
    "Default": None,
    "Logistic regression": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
    "Shrinkage LDA": make_pipeline(StandardScaler(), LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")),
    "Extra trees": ExtraTreesClassifier(),
}


def measure(classifier, views, y, train, test):
    model = cs.BayesFusion({name: cs.Features(classifier) for name in views})
    fusion, seconds = timed(model.fit, rows_of(views, train), y[train])
    rng = np.random.default_rng(0)
    wrong = [fusion.score(corrupt(rows_of(views, test), 1, rng, rng.permutation)[0], y[test]) for _ in range(3)]
    return fusion.score(rows_of(views, test), y[test]), np.mean(wrong), seconds, len(pickle.dumps(fusion)) / 1e6


def tables(data):
    rows = {label: {} for label in CANDIDATES}
    with threadpool_limits(1):
        for name in ["leaves100", "mfeat", "landsat"]:
            views, y = read_views(data / name)
            splits = list(StratifiedShuffleSplit(2, test_size=0.25, random_state=1).split(y, y))
            for label, classifier in CANDIDATES.items():
                figures = np.mean([measure(classifier, views, y, *split) for split in splits], axis=0)
                rows[label][f"`{name}`"] = "{:.1%}, {:.1%}, {:.0f} s, {:.0f} MB".format(*figures)
    yield "classifiers", table(rows, "Classifier")
