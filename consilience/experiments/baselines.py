"""The standard combination methods against which every model is compared."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from consilience.core.numerics import Floats
from consilience.experiments.discriminant import ALL_COLUMNS, Discriminant, Encoding
from consilience.experiments.failing import Corruption
from consilience.experiments.folds import Fold, Inputs, Prediction
from consilience.models.bayes import BayesFusion

COMBINED = ["mean", "product", "stacking"]
# The product rule mixes each report with this much of a uniform distribution, so that one zero cannot veto a class.
_FLOOR = 0.01
# Giving every row this weight divides the L2 penalty by it. The penalty's own parameter varies by scikit-learn version.
_STACKING_WEIGHT = 10.0


def alone(source: str) -> str:
    """Return the name of the baseline that uses only this source."""
    return f"{source} alone"


def combined(encoding: Encoding | None) -> list[str]:
    """Return the names of the baselines that use all sources."""
    return [*COMBINED, ALL_COLUMNS] if encoding else COMBINED


class Baselines:
    """The baselines of one fold: each single source, and the mean, product and stacking of their uncalibrated reports.

    An `encoding` adds linear discriminant analysis on all columns. `fitted` may give a default `BayesFusion` that was
    fitted on this fold, with its test rows. It has the same reports, so passing it saves a fit.
    """

    def __init__(self, fold: Fold, encoding: Encoding | None, fitted: tuple[BayesFusion, Inputs] | None) -> None:
        self.names = [*combined(encoding), *map(alone, fold.study.sources)]
        self._discriminant = encoding and Discriminant(fold, encoding)
        # Without `calibrate` a measurement gets coarse bins, which would understate its accuracy as a single source.
        fusion, self._test = fitted or fold.fit(BayesFusion.naive(calibrate=True))
        self._fusion: BayesFusion = fusion
        held_out = self._fusion.training_.held_out()
        self._prior, self._stacker = self._fusion.training_.class_shares, None
        if len(np.unique(held_out.labels)) > 1:
            weights = np.full(len(held_out.labels), _STACKING_WEIGHT)
            self._stacker = LogisticRegression(max_iter=500)
            self._stacker.fit(np.hstack(held_out.probabilities), held_out.labels, sample_weight=weights)

    def answers(self, corrupt: Corruption, names: Sequence[str]) -> dict[str, Prediction]:
        """Return the predictions of the named baselines on the test rows, after applying `corrupt` to those rows."""
        found = self._of_reports(corrupt(self._test)) if set(names) - {ALL_COLUMNS} else {}
        if self._discriminant and ALL_COLUMNS in names:
            found[ALL_COLUMNS] = self._discriminant.probability(corrupt)
        return {name: Prediction.of(found[name]) for name in names}

    def _of_reports(self, X: Inputs) -> dict[str, Floats]:
        reported = self._fusion.source_probabilities(X).transpose("source", ...).to_numpy()
        present, prior = ~np.isnan(reported[..., :1]), self._prior
        own: Floats = np.where(present, reported, prior)
        counts = present.sum(axis=0)
        ratios = np.log(((1 - _FLOOR) * own + _FLOOR / len(prior)) / prior) * present
        stacked = np.tile(prior, (own.shape[1], 1))
        if self._stacker is not None:
            stacked[:] = 0
            stacked[:, self._stacker.classes_] = self._stacker.predict_proba(np.hstack(list(own)))
        mean = np.where(counts > 0, (own * present).sum(axis=0) / np.maximum(counts, 1), prior)
        product = softmax(np.log(prior) + ratios.sum(axis=0), axis=1)
        names = *COMBINED, *map(alone, self._fusion.sources_)
        return dict(zip(names, (mean, product, stacked, *own), strict=True))
