"""Every model's out-of-fold predictions, listed fold by fold."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import Integers
from consilience.experiments.failing import CONDITIONS
from consilience.experiments.folds import Study
from consilience.experiments.reporting.ranking import Decisions, rare_classes
from consilience.experiments.validation import Trial


class HeldOut:
    """The trials of one cross-validation, with the fitted models, so that the best one can be queried further."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.counts = np.bincount(study.truth, minlength=len(study.classes))
        self.rare = rare_classes(self.counts)
        self._trials: list[Trial] = []
        self._decisions: dict[tuple[str, str], list[Decisions]] = {}

    def add(self, trial: Trial) -> None:
        self._trials.append(trial._replace(answers={}))
        for name, answers in trial.answers.items():
            for condition, answer in zip(CONDITIONS, answers, strict=False):
                self._decisions.setdefault((name, condition), []).append(Decisions.of(answer, self.rare))

    @property
    def rows(self) -> Integers:
        return np.concatenate([trial.fold.test for trial in self._trials])

    def decisions(self, model: str, condition: str = "sound") -> Decisions | None:
        """Return a model's decisions in one condition, or None: a model that is not a fusion has only clean rows."""
        parts = self._decisions.get((model, condition))
        return Decisions.joined(parts) if parts else None

    def majority(self) -> Decisions:
        """Return the decisions of a classifier that always predicts the majority class."""
        rows, shares = len(self.study.truth), self.counts / self.counts.sum()
        return Decisions(
            np.full(rows, shares.argmax()), np.full(rows, shares.max()), np.tile(shares[self.rare], (rows, 1))
        )

    def last(self, model: str) -> Any:
        """Return a model as it was fitted in the last fold."""
        return self._trials[-1].fitted[model][0]

    def sources_of(self, model: str) -> list[str]:
        return list(getattr(self.last(model), "sources_", ()))

    def without(self, model: str, sources: Collection[str]) -> Decisions:
        """Return a fusion's decisions when some `sources` are missing in every row."""
        answers = (fold.answer_without(*fitted[model], sources) for fold, fitted, *_ in self._trials)
        return Decisions.joined([Decisions.of(answer, self.rare) for answer in answers])

    def failing(self, model: str, how: str, count: int) -> Decisions:
        """Return the decisions of a fusion or a baseline when `count` sources in each row are missing or wrong."""
        if count < 2 and (known := self.decisions(model, f"one {how}" if count else "sound")):
            return known
        parts = []
        for trial in self._trials:
            corrupt = partial(trial.failures.corrupt, how=how, count=count)
            if model in trial.fitted:
                fusion, test = trial.fitted[model]
                answer = trial.fold.answer(fusion, corrupt(test))
            else:
                answer = trial.baselines.answers(corrupt, [model])[model]
            parts.append(Decisions.of(answer, self.rare))
        return Decisions.joined(parts)

    def accuracy_by_level(self, model: str) -> dict[str, float]:
        """Return the accuracy at each coarser level of the hierarchy, if there is one."""
        if self.study.hierarchy is None:
            return {}
        probability = np.vstack([fold.answer(*fitted[model]).probability for fold, fitted, *_ in self._trials])
        return {
            level: float(table[self.study.truth[self.rows], (probability @ table).argmax(axis=1)].mean())
            for level, _, table in self.study.hierarchy.tables()
        }

    def disputes(self, model: str) -> pd.DataFrame:
        """Return each row's conflict, and the sources with the most support for and against the decision."""
        parts = []
        for _, fitted, *_ in self._trials:
            fusion, test = fitted[model]
            result = fusion.infer(test)
            names, support = np.array([*result.indexes["source"], ""], dtype=object), result["support"].to_numpy()
            sides = {
                side: names[np.where((sign * support).max(axis=1) > 0, (sign * support).argmax(axis=1), -1)]
                for side, sign in {"most for": 1, "most against": -1}.items()
            }
            parts.append(pd.DataFrame({"conflict": result["conflict"].to_numpy(), **sides}))
        return pd.concat(parts, ignore_index=True)
