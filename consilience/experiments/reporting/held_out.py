"""Every model's answers on the rows that it had not seen, in the order of the folds."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import Integers
from consilience.experiments.folds import Fold, Inputs, Study, replaced
from consilience.experiments.reporting.yardstick import Guesses, rare_classes
from consilience.experiments.validation import CONDITIONS, Trial


class HeldOut:
    """Collects the trials of one cross-validation. It keeps the fitted models, to ask the best one more."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.counts = np.bincount(study.truth, minlength=len(study.classes))
        self.rare = rare_classes(self.counts)
        self._folds: list[tuple[Fold, dict[str, tuple[Any, Inputs]]]] = []
        self._guesses: dict[tuple[str, str], list[Guesses]] = {}

    def add(self, trial: Trial) -> None:
        self._folds.append((trial.fold, trial.fitted))
        for name, answers in trial.answers.items():
            for condition, answer in zip(CONDITIONS, answers, strict=False):
                self._guesses.setdefault((name, condition), []).append(Guesses.of(answer, self.rare))

    @property
    def rows(self) -> Integers:
        return np.concatenate([fold.test for fold, _ in self._folds])

    def guesses(self, model: str, condition: str = "sound") -> Guesses | None:
        """A model that is no fusion is tried only on sound rows."""
        parts = self._guesses.get((model, condition))
        return Guesses.joined(parts) if parts else None

    def commonest(self) -> Guesses:
        rows, shares = len(self.study.truth), self.counts / self.counts.sum()
        return Guesses(
            np.full(rows, shares.argmax()), np.full(rows, shares.max()), np.tile(shares[self.rare], (rows, 1))
        )

    def last(self, model: str) -> Any:
        """Return a model as the last fold fitted it."""
        _, fitted = self._folds[-1]
        return fitted[model][0]

    def sources_of(self, model: str) -> list[str]:
        return list(getattr(self.last(model), "sources_", ()))

    def without(self, model: str, sources: Collection[str]) -> Guesses:
        parts = []
        for fold, fitted in self._folds:
            fusion, test = fitted[model]
            absent = dict.fromkeys(sources, np.ones(len(fold.test), dtype=bool))
            parts.append(Guesses.of(fold.answer(fusion, replaced(test, absent, None)), self.rare))
        return Guesses.joined(parts)

    def disputes(self, model: str) -> pd.DataFrame:
        """Return each row's conflict, and the sources that spoke most for and against the fusion's decision."""
        parts = []
        for _, fitted in self._folds:
            fusion, test = fitted[model]
            result = fusion.infer(test)
            names, support = np.array([*result.indexes["source"], ""], dtype=object), result["support"].to_numpy()
            sides = {
                side: names[np.where((sign * support).max(axis=1) > 0, (sign * support).argmax(axis=1), -1)]
                for side, sign in {"most for": 1, "most against": -1}.items()
            }
            parts.append(pd.DataFrame({"conflict": result["conflict"].to_numpy(), **sides}))
        return pd.concat(parts, ignore_index=True)
