"""How every fusion of classes is fitted, updated and adapted, under scikit-learn's conventions."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from consilience.core.aliases import (
    Classes,
    RowValues,
    Seed,
    SourceData,
    Targets,
    Times,
)
from consilience.core.batch import Batch
from consilience.core.marks import MARK
from consilience.core.numerics import Array, Floats, Integers
from consilience.core.readings import Ledger
from consilience.core.wording import listing, require_count, show
from consilience.models.analysis import sets
from consilience.models.crowds.fitting import fit_by_agreement
from consilience.models.crowds.unlabelled import with_unlabelled_rows
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.inputs import group_headers, read_sources
from consilience.models.data.labels import encode_labels, read_labels
from consilience.models.data.provenance import recorded_reader
from consilience.models.data.settings import Settings, read_shares
from consilience.models.data.training import shares_of
from consilience.models.engines.base import Engine
from consilience.models.engines.choice import engine_of
from consilience.models.learning.checking import remarks_on
from consilience.models.learning.coarse_labels import finest_labels
from consilience.models.learning.first_rows import FIRST_ROWS, FirstRows
from consilience.models.learning.fitting import counted_state, fit_sources
from consilience.models.learning.rows import with_numbers
from consilience.models.learning.state import TrainingState
from consilience.models.learning.updating import training_of
from consilience.models.model import FittedModel
from consilience.models.resolution import RESERVED, resolve
from consilience.models.shift.adaptation import Adaptation
from consilience.models.shift.batches import Watch, rows_to_label
from consilience.models.shift.detection import Shift
from consilience.models.sources.base import Source
from consilience.models.sources.problem import Problem
from consilience.models.terms.structure import projected, with_own_reports
from consilience.models.time.learning import in_recordings, learn_chain
from consilience.models.update import Learner, adapted, problem_of, updated


class FusionEstimator(ClassifierMixin, BaseEstimator, ABC):
    """The methods that learn, which `BayesFusion` and `BeliefFusion` share."""

    sources: Mapping[str, Source] | None
    prior: Any
    calibrate: bool
    random_state: Seed
    #: How the command line read the training table, if it made this model.
    table_: dict[str, Any]
    _engine: Engine
    _sets: sets.Calibration | None
    _merits: dict[str, Floats]
    _first_rows: FirstRows | None

    @abstractmethod
    def _settings(self, names: list[str], seed: int) -> Settings:
        """Validate the constructor's arguments, and return the settings for learning."""

    @abstractmethod
    def _learned(
        self, state: TrainingState, sources: Mapping[str, Source], classes: Array, problem: Problem | None
    ) -> tuple[FittedModel, TrainingState]:
        """Learn a model from the `state`, which holds all available rows. In `partial_fit` there is no `problem`."""

    def _prior(self, state: TrainingState, classes: Array) -> Floats:
        return state.class_shares if self._learns_prior else read_shares(self.prior, classes.tolist(), "prior")

    @property
    def _learns_prior(self) -> bool:
        return isinstance(self.prior, str) and self.prior == "learn"

    def _resolved(self, X: SourceData, y: Any, sources: Mapping[str, Source] | None, **options: Any) -> Problem:
        """Read the rows, and settle the classes and each source's kind. The `options` are those of `resolve`."""
        return resolve(X, y, sources, calibrate=bool(self.calibrate), owner=type(self).__name__, **options)

    def _finest(self, batch: Batch, y: Any) -> Any:
        """Replace each coarse label by a class under it, drawn from this fusion's posterior."""
        hierarchy = self.model_.hierarchy
        if hierarchy is None or not hierarchy.is_coarse(labels := read_labels(y, batch).values).any():
            return y
        quiet = replace(batch, ledger=Ledger("Source", None, quiet=True))
        finest = finest_labels(self.model_, self.training_, quiet, labels, self._engine.probabilities(quiet))
        return pd.Series(finest, batch.index, object)

    def _require_time(self) -> None:
        raise ValueError(
            f"{type(self).__name__} answers row by row. Leave out sequences and times, or use BayesFusion."
        )

    def _require_feasible(self, sources: int, classes: Array) -> None:
        """Refuse settings that cannot work at this size. `fit` does so before it trains any classifier."""

    @property
    def classes_(self) -> Array:
        """The labels, and any further class for which a `Scores` source has a column, of shape (classes,)."""
        return self._fitted().classes

    @property
    def sources_(self) -> dict[str, Source]:
        """The fitted sources, by name."""
        return dict(self._fitted().sources)

    @property
    def prior_(self) -> Floats:
        """The prior probability of each of `classes_`, of shape (classes,)."""
        return self._fitted().prior.copy()

    @property
    def reader_(self) -> dict[str, Any] | None:
        """The image reader whose table this model was fitted on, if any, with its settings and detectors."""
        return self._fitted().reader

    @property
    def shift_(self) -> Shift:
        """What `adapt` found: "none", label shift ("classes"), or drift of the sources ("sources")."""
        return self._adaptation().shift

    @property
    def adaptation_(self) -> str:
        """What `adapt` found and did, in a sentence."""
        return self._adaptation().in_words()

    def fit(
        self,
        X: SourceData,
        y: "Targets | None" = None,
        *,
        classes: "Classes | None" = None,
        groups: "RowValues | None" = None,
        sample_weight: "RowValues | None" = None,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
    ) -> Self:
        """Fit the sources, and learn how far to trust each from its out-of-fold reports.

        Parameters
        ----------
        X : SourceData
            The readings: a mapping from each source's name to an array of shape (rows,) or (rows, fields), a data
            frame with the columns `source` or `source.field`, a Dataset, or records. NaN and None are missing readings.
        y : Targets of shape (rows,), optional
            The true classes. Rows whose label is None or NaN, or all rows if there is no `y`, are learned from through
            the sources' agreement. The labelled rows need not be a random sample.
        classes : Classes, optional
            The classes, in the order that `classes_` is to have. A vote for anything else is an abstention. In a
            hierarchy, `classes_` is the finest level, and a label, a vote or a score may name any level.
        groups : RowValues of shape (rows,), optional
            The batch, site or subject of each row. Cross-validation always holds out the rows of a group together.
        sample_weight : RowValues of shape (rows,), optional
            How many rows each row counts for.
        sequences : RowValues of shape (rows,), optional
            The id of each row's recording, within which the rows are in time order. A `BayesFusion` then also learns
            a hidden Markov model of the class and of each source's health.
        times : Times of shape (rows,), optional
            The time stamp of each row. Without `sequences`, all rows form one recording.

        Returns
        -------
        self
            If the fit fails, any earlier model is left as it was.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(X, y)
        >>> fusion.predict({"a": [0.1, 3.2], "b": [-0.4, None], "c": [0.3, 2.8]}).tolist()
        [0, 1]
        """
        return self._fit(X, y, groups, sample_weight, classes, keep_order=True, sequences=sequences, times=times)

    def partial_fit(
        self,
        X: SourceData,
        y: Targets,
        classes: "Classes | None" = None,
        *,
        forget: float | Literal["auto"] = "auto",
        groups: "RowValues | None" = None,
        sample_weight: "RowValues | None" = None,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
    ) -> Self:
        """Learn from more labelled rows. They may have been selected in any way, for example for being hard.

        A source that has drifted is learned from the new rows alone, with new bins or a new classifier if those do
        better. New categories are added, and so is a new source if `X` also has all the earlier ones.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        y : Targets of shape (rows,)
            The true classes. Every row needs one.
        classes : Classes, optional
            All the classes, for a first call whose rows may not show them all.
        forget : "auto" or float, default "auto"
            The fraction of their weight that the earlier rows lose, from 0 to 1. "auto" keeps their whole weight, but
            forgets the earlier reports of any source that has drifted.
        groups, sample_weight, sequences, times : shape (rows,), optional
            As in `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(cs.table(X)[:150], y[:150])
        >>> fusion.partial_fit(cs.table(X)[150:], y[150:]).summary()["rows"].values.tolist()
        [200, 200, 200]
        """
        if forget != "auto" and not (isinstance(forget, Real) and 0 <= forget <= 1):
            raise ValueError(f"forget is {show(forget)}. Give 'auto', or a share from 0 to 1.")
        is_plain = groups is None and sample_weight is None and sequences is None and times is None
        if "model_" not in vars(self):
            self._fit(X, y, groups, sample_weight, classes, sequences=sequences, times=times)
            self._first_rows = FirstRows.of(self.model_, self._read(X), y) if is_plain else None
            return self
        classes = hierarchy.classes if (hierarchy := Hierarchy.of(classes)) else classes
        if classes is not None and not set(classes) <= set(self.classes_.tolist()):
            raise ValueError(
                f"classes are {listing(classes)}, but were {listing(self.classes_)}. To add one, call fit."
            )
        with self._read_with_new_sources(X) as batch:
            training = training_of(self.model_, self.training_, batch, self._finest(batch, y), groups, sample_weight)
            if self._first_rows and is_plain and forget in ("auto", 0) and (rows := self._first_rows.joined(batch, y)):
                fresh = clone(self)._fit(
                    rows.X, rows.y, None, None, self.model_.hierarchy or self.classes_, keep_order=True
                )
                self._adopt(replace(fresh.model_, reader=self.reader_), fresh.training_)
                self._first_rows = rows if len(rows.y) < FIRST_ROWS else None
                return self
            problem, recordings = problem_of(self.model_, batch, training), None
            if sequences is not None or times is not None:
                self._require_time()
                problem, recordings = in_recordings(problem, sequences, times)
            model, state = updated(self._learner(), self.model_, self.training_, problem, recordings, forget)
            if len(model.sources) > len(self.model_.sources):
                batch.ledger.remarks += remarks_on(model, state)
        if len(model.sources) > len(self.model_.sources):
            self._note_columns(X, batch)
        return self._adopt(model, state)

    def adapt(self, X: SourceData, y: "Targets | None" = None) -> Self:
        """Return a new fusion for rows like `X`, such as next month's batch, from no labels or a few.

        Under label shift, the prior is estimated again by expectation maximisation (Saerens et al., 2002). If the
        sources have drifted, the rows are labelled by co-training (Blum and Mitchell, 1998), and trust is learned again
        from them. If nothing has changed, the answers stay as they are. This fusion is not modified.

        Parameters
        ----------
        X : SourceData
            The new rows. Following a drift needs at least 50, and at most 2,000 are used.
        y : Targets of shape (rows,), optional
            Their labels, with None or NaN where there is none. `to_label` says which rows to label.

        Returns
        -------
        Fusion
            A fusion of the same class, which can be adapted to the next batch in turn. Its `shift_` is "none",
            "classes" or "sources", and its `adaptation_` says in a sentence what was done.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(X, y)
        >>> later = {name: rng.normal(3.0 * (np.arange(300) < 30)) for name in "abc"}
        >>> adapted = fusion.adapt(later)
        >>> adapted.shift_, adapted.prior_.round(1).tolist()
        ('classes', [0.9, 0.1])
        """
        with self._read(X) as batch:
            labels = encode_labels(read_labels(self._finest(batch, y), batch), self.classes_)
            model, state = adapted(self._learner(), self.model_, self.training_, batch, labels)
            if not state.adaptation.followed:
                batch.ledger.remarks.append(state.adaptation.in_words())
        return copy(self)._adopt(model, state)

    def to_label(self, X: SourceData, n: int) -> Integers:
        """Choose the rows whose labels would help `adapt` most.

        Each is the row at the centre of a cluster of rows with similar reports, and so represents many others.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        n : int
            How many rows to choose. It should exceed the number of classes.

        Returns
        -------
        array of shape (n,)
            Positions in `X`, the most useful first. A row in which no source reports is never chosen, so there may be
            fewer than `n`.
        """
        require_count(n, "n")
        with self._read(X) as batch:
            return rows_to_label(self.model_, self.training_, batch, n)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings, as scikit-learn's `get_params` does.

        Parameters
        ----------
        deep : bool, default True
            Whether to include each declared source under its name, and its settings as `name__setting`.

        Returns
        -------
        dict
        """
        params = super().get_params(deep=deep)
        if deep and isinstance(self.sources, Mapping):
            for name, source in self.sources.items():
                if isinstance(source, Source) and name not in params:
                    params[name] = source
                    params.update({f"{name}__{key}": value for key, value in source.get_params().items()})
        return params

    def set_params(self, **params: Any) -> Self:
        """Change settings, as scikit-learn's `set_params` does.

        Parameters
        ----------
        **params
            Any keys of `get_params`. A source's name replaces that source, and `name__setting` changes its setting.

        Returns
        -------
        self
        """
        self.sources = params.pop("sources", self.sources)
        if isinstance(self.sources, Mapping):
            taken = super().get_params(deep=False)
            if replaced := {name: params.pop(name) for name in self.sources if name in params and name not in taken}:
                self.sources = {**self.sources, **replaced}
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _adopt(self, model: FittedModel, training: TrainingState) -> Self:
        """Take on a fitted model. This comes last in `fit`, so that a failed fit leaves the earlier model intact."""
        self._engine = engine_of(model)
        self._merits = {}
        self._first_rows = None
        self._watch = Watch(model, training)
        self._sets = None
        self.model_, self.training_ = model, training
        return self

    def _fitted(self) -> FittedModel:
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit(X, y) first.")
        return self.model_

    def _read(self, X: SourceData) -> Batch:
        return self._fitted().read(X, type(self).__name__)

    def _read_with_new_sources(self, X: SourceData) -> Batch:
        """Accept an unknown source only beside all the earlier ones, so that a misspelt name is not taken for one."""
        names = list(self.sources_)
        if isinstance(X, pd.DataFrame | Mapping):
            given = list(map(str, group_headers(X.columns, names) if isinstance(X, pd.DataFrame) else X))
            further = [name for name in given if name not in {*names, *RESERVED, MARK}]
            if further and set(names) <= set(given) and set(further) <= set(self.sources or further):
                return read_sources(X, names + further, type(self).__name__)
        return self._read(X)

    def _adaptation(self) -> Adaptation:
        if "training_" not in vars(self) or self.training_.adaptation is None:
            raise AttributeError("This fusion has not been adapted. Ask the one that adapt(X) returns.")
        return self.training_.adaptation

    def _learner(self) -> Learner:
        model = self.model_
        return Learner(
            settings=self._settings,
            learn=lambda state, sources: self._learn(state, sources, model.classes, model.hierarchy),
            prior=lambda state: self._prior(state, model.classes),
            declared=self.sources or {},
            fixed=getattr(self, "structure", None) is not None,
        )

    def _note_columns(self, X: SourceData, batch: Batch) -> None:
        self.n_features_in_ = np.shape(X)[1] if isinstance(X, pd.DataFrame) else len(batch.columns)
        self.__dict__.pop("feature_names_in_", None)
        if isinstance(X, pd.DataFrame) and all(isinstance(header, str) for header in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(dtype=object)

    def _fit(
        self,
        X: SourceData,
        y: Any,
        groups: Any,
        sample_weight: Any,
        classes: Any,
        *,
        keep_order: bool = False,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
    ) -> Self:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        options: dict[str, Any] = {"classes": classes, "groups": groups, "sample_weight": sample_weight, "seed": seed}
        problem = self._resolved(X, y, self.sources, **options, keep_order=keep_order)
        hierarchy = problem.training.hierarchy
        if hierarchy and hierarchy.is_coarse(read_labels(y, problem.batch).values).any():
            # A first fit treats the coarse labels as missing, and then says which class under each is likely.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                first = clone(self)._fit_problem(self._resolved(X, y, self.sources, **options), seed, None)
            problem = self._resolved(X, first._finest(problem.batch, y), self.sources, **options)
        self._fit_problem(problem, seed, recorded_reader(X), sequences, times)
        self._note_columns(X, problem.batch)
        return self

    def _fit_problem(
        self, problem: Problem, seed: int, reader: dict[str, Any] | None, sequences: Any = None, times: Any = None
    ) -> Self:
        recordings = None
        if sequences is not None or times is not None:
            self._require_time()
            problem, recordings = in_recordings(problem, sequences, times)
        self._require_feasible(len(problem.sources), problem.training.classes)
        settings = self._settings(list(problem.sources), seed)
        # Over time the health filter down-weights a failing source, and shrinkage to the sources' mean would undo that.
        settings = replace(settings, fading=settings.fading and recordings is None)
        with problem.batch as batch:
            own_reports = fit_sources(problem)
            reports = fit_by_agreement(problem, projected(own_reports, problem))
            state = counted_state(problem, reports, settings)
            if settings.joint and recordings is None:
                state = replace(state, rows=with_numbers(state.rows, problem.sources, problem.readings))
            state = with_unlabelled_rows(state, problem.sources, problem.training.classes)
            state = with_own_reports(state, own_reports, problem)
            model, kept = self._learn(
                state, problem.sources, problem.training.classes, problem.training.hierarchy, problem
            )
            chain = recordings and learn_chain(model, replace(kept, rows=state.rows), batch, recordings)
            if settings.calibrate or np.isnan([settings.nu, settings.fault_rate]).any():
                batch.ledger.remarks += remarks_on(model, kept)
        return self._adopt(replace(model, reader=reader, chain=chain), kept)

    def _learn(
        self,
        state: TrainingState,
        sources: Mapping[str, Source],
        classes: Array,
        hierarchy: Hierarchy | None,
        problem: Problem | None = None,
    ) -> tuple[FittedModel, TrainingState]:
        """Return the model, and the training state cut down to the validation sample."""
        state = replace(state, class_shares=shares_of(state.rows.class_counts, shrink=state.settings.calibrate))
        model, state = self._learned(state, sources, classes, problem)
        rows = replace(state.rows, numbers={at: state.rows.numbers[at] for at in model.numeric})
        return model.with_hierarchy(hierarchy), replace(state, rows=rows.bounded(state.settings.seed))
