"""The report's section on recordings: the gain from modelling time, and when each source failed."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

from consilience.core.numerics import Array, Floats, Integers
from consilience.core.wording import counted, show
from consilience.experiments.folds import inputs_of, row_ids, take, training_groups
from consilience.experiments.reporting.page import COUNT, PERCENT, Chart, Section, Table
from consilience.experiments.timelines import timeline
from consilience.models.bayes import BayesFusion
from consilience.models.resolution import resolve
from consilience.models.sources.base import Source
from consilience.models.sources.problem import Problem
from consilience.models.time.learning import in_recordings
from consilience.models.time.recordings import Recordings
from consilience.models.trust.messages import LEAST_MESSAGE

_WAYS = "row by row", "from earlier rows", "looking ahead too"
_MOST_TIMELINES = 3


@dataclass(frozen=True)
class OverTime:
    """Recordings to evaluate. `validated` returns a copy with the last three fields filled by out-of-fold results."""

    problem: Problem
    recordings: Recordings
    ids: pd.Index
    probabilities: Floats | None = None
    result: xr.Dataset | None = None
    episodes: pd.DataFrame | None = None

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        sources: Mapping[str, Source] | None,
        ids: Any,
        *,
        sequences: Any,
        times: Any,
        **options: Any,
    ) -> Self:
        """Parse the input. The `options` are passed to `resolve`."""
        problem, recordings = in_recordings(resolve(X, y, sources, **options), sequences, times)
        if problem.training.groups is None:
            raise ValueError("The recordings are too short to hold any out. Evaluate them row by row.")
        return cls(problem, recordings, row_ids(ids, problem.batch))

    @property
    def groups(self) -> pd.Series:
        """The units that are held out together: whole recordings, or long stretches of them."""
        return pd.Series(self.problem.training.groups, self.problem.batch.index)

    @property
    def labels(self) -> Array:
        training = self.problem.training
        return np.array([*training.classes.tolist(), None], dtype=object)[training.labels]

    @property
    def labelled_groups(self) -> int:
        return int(self.groups[self.problem.training.labelled].nunique())

    def validated(self, fusion: BayesFusion, folds: int, progress: Callable[[str], None] | None) -> Self:
        """Cross-validate a fusion in three ways: row by row, filtering, and smoothing."""
        training, recordings, groups = self.problem.training, self.recordings, self.groups.to_numpy()
        X, y = inputs_of(self.problem), self.labels
        recording = recordings.restored(recordings.numbers)
        # A recording that spans several groups is cut into one sequence for each.
        stretch = recording * (groups.max() + 1) + groups
        fusion = clone(fusion).set_params(sources=fusion.sources or self.problem.sources)
        probabilities = np.empty((len(_WAYS), len(y), len(training.classes)))
        classes = training.hierarchy or training.classes
        answers, failures = [], []
        for number, (fit, test) in enumerate(GroupKFold(folds).split(groups, groups=groups), start=1):
            if progress:
                progress(f"Over time, fold {number} of {folds}")
            fit_timing, timing = ({"sequences": stretch[r], "times": recordings.times_of(r)} for r in (fit, test))
            # The row-by-row cross-validation has already given any warning about these rows.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                fusion.fit(take(X, fit), y[fit], classes=classes, groups=training_groups(groups, fit, 3), **fit_timing)
                rows = take(X, test)
                result = fusion.infer(rows, **timing)
                probabilities[0, test] = fusion.predict_proba(rows)
                probabilities[1, test] = fusion.predict_proba(rows, **timing, look_ahead=False)
            probabilities[2, test] = result["probability"]
            answers.append(result[["decision", "present", "fault", "health", "probability"]].assign_coords(sample=test))
            failures.append(_placed(result, test))
        episodes = pd.concat(failures).sort_values(["rows", "first"], ascending=[False, True])
        episodes["sequence"] = recordings.names[recording[episodes["first"].to_numpy(int)]]
        result = xr.concat(answers, "sample").sortby("sample")
        return replace(self, probabilities=probabilities, result=result, episodes=episodes)

    def scores(self) -> pd.DataFrame:
        labels = self.problem.training.labels
        probabilities, truth = np.asarray(self.probabilities)[:, labels >= 0], labels[labels >= 0]
        losses = -np.log(np.maximum(probabilities[:, np.arange(len(truth)), truth], LEAST_MESSAGE))
        accuracy = (probabilities.argmax(axis=2) == truth).mean(axis=1)
        return pd.DataFrame({"answering": _WAYS, "accuracy": accuracy, "log loss": losses.mean(axis=1)})

    def finding(self) -> str:
        (alone, filtered, smoothed), episodes = self.scores()["accuracy"], pd.DataFrame(self.episodes)
        sentence = (
            f"Over time, the fusion was right on {smoothed:.1%} of the rows, on {filtered:.1%} without looking ahead, "
            f"and on {alone:.1%} row by row. "
        )
        if episodes.empty:
            return sentence + "No source failed for any length of time."
        worst = episodes.iloc[0]
        return sentence + (
            f"Sources seem to have failed {counted(len(episodes), 'time')}; the longest was {show(worst['source'])}, "
            f"{worst['condition']} for {counted(worst['rows'], 'row')}."
        )

    def section(self) -> Section:
        assert self.result is not None, "The recordings must be validated first."
        names = self.recordings.names
        recording = self.recordings.restored(self.recordings.numbers)
        failed = np.bincount(recording, (self.result["fault"] > 0.5).sum("source"))
        y, charts = self.labels, []
        for number in np.lexsort((-np.bincount(recording), -failed))[:_MOST_TIMELINES]:
            rows, title = np.flatnonzero(recording == number), str(names[number]) if len(names) > 1 else ""
            figure = timeline(self.result.isel(sample=rows), y[rows], title=title)
            charts.append(Chart(figure, f"The class and each source's health over time. {title}".strip(), wide=True))
        formats = {"accuracy": PERCENT, "log loss": "{:.3f}"}
        tables = [Table(name="time", frame=self.scores(), formats=formats, bar="accuracy")]
        if len(episodes := pd.DataFrame(self.episodes)):
            ids: Array = self.ids.to_flat_index().to_numpy()
            episodes = episodes.assign(**{end: ids[episodes[end].to_numpy(int)] for end in ("first", "last")})
            shown = episodes.drop(columns=["recovered", "sequence"] if len(names) == 1 else ["recovered"])
            tables.append(Table(name="failures", frame=shown, formats={"rows": COUNT}, most_rows=10))
        return Section(
            "Over time",
            "Each recording, or long stretch of one, was classified by a fusion that had not seen it. The timelines "
            "show the recordings with the most failures. A frozen source repeats one reading. An unrelated source "
            "keeps disagreeing with the others, as a working source also does during a long misclassification. The "
            "sections below treat the rows as independent.",
            charts,
            tables,
        )


def _placed(result: xr.Dataset, rows: Integers) -> pd.DataFrame:
    """Tabulate a fold's failure episodes, with their first and last rows as positions in the whole data set."""
    episodes = pd.DataFrame(result["episodes"].to_numpy(), columns=result["detail"].to_numpy().tolist())
    return episodes.assign(**{end: rows[episodes[end].to_numpy(int)] for end in ("first", "last")})
