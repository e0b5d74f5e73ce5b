"""The questions that every fitted fusion of classes answers."""

from abc import abstractmethod
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.aliases import (
    Costs,
    RowValues,
    SourceData,
    Targets,
    Times,
)
from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Array, Floats
from consilience.core.wording import require_count, show
from consilience.inference.graph import distributions
from consilience.models.analysis import diagnosis, sets
from consilience.models.crowds.description import describe_raters
from consilience.models.crowds.prevalence import prevalence
from consilience.models.data.labels import read_labels
from consilience.models.engines.base import Engine
from consilience.models.engines.recognition import allowing_for_unknown, recognise
from consilience.models.estimator import FusionEstimator
from consilience.models.learning.fitting import cross_fitted, learn
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.plans.plan import Plan, make_plan
from consilience.models.trust.explanation import doubt


class Fusion(FusionEstimator):
    """The methods of a fitted fusion of classes, which `BayesFusion` and `BeliefFusion` share."""

    def _relearned(self, state: TrainingState) -> FittedModel:
        """Learn the tables and the trust of the fitted model again, from some of its rows."""
        return learn(state, self.model_.sources, self.classes_, self.prior_)

    def _engine_for(self, batch: Batch, sequences: Any, times: Any, look_ahead: bool) -> Engine:
        if sequences is not None or times is not None:
            self._require_time()
        return self._engine

    @abstractmethod
    def infer(self, X: SourceData) -> xr.Dataset:
        """Fuse each row, and explain the answer. Each engine documents its own arguments and result."""

    def predict_proba(
        self,
        X: SourceData,
        *,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
        look_ahead: bool = True,
    ) -> Floats:
        """Return the posterior probability of each class.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        sequences, times : RowValues and Times of shape (rows,), optional
            As in `fit`. With either, a `BayesFusion` that was fitted on recordings fuses the rows over time.
        look_ahead : bool, default True
            Over time, whether to smooth over the whole recording. If False, each answer uses only the rows up to it.

        Returns
        -------
        array of shape (rows, classes)
            The columns follow `classes_`. A row without any reading gets the prior.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(X, y)
        >>> fusion.predict_proba({"a": [-0.2], "b": [0.4]}).round(1).tolist()
        [[1.0, 0.0]]
        """
        with self._read_to_answer(X) as batch:
            engine = self._engine_for(batch, sequences, times, look_ahead)
            return allowing_for_unknown(engine.probabilities(batch), self.model_, batch)

    def predict(
        self,
        X: SourceData,
        *,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
        look_ahead: bool = True,
    ) -> Array:
        """Return the most probable class of each row. `decide` takes unequal costs into account.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        sequences, times : RowValues and Times of shape (rows,), optional
            As in `fit`. With either, a `BayesFusion` that was fitted on recordings fuses the rows over time.
        look_ahead : bool, default True
            Over time, whether to smooth over the whole recording. If False, each answer uses only the rows up to it.

        Returns
        -------
        array of shape (rows,)
        """
        with self._read_to_answer(X) as batch:
            recognise(self.model_, batch)
            return self.classes_[self._engine_for(batch, sequences, times, look_ahead).ranked(batch, 1)[1][:, 0]]

    def score(
        self,
        X: SourceData,
        y: Targets,
        sample_weight: "RowValues | None" = None,
        *,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
        look_ahead: bool = True,
    ) -> float:
        """Return the accuracy on the labelled rows.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        y : Targets of shape (rows,)
            The true classes. Rows without one are skipped. In a hierarchy, any class under a coarse label is right.
        sample_weight : RowValues of shape (rows,), optional
            How many rows each row counts for.
        sequences, times : RowValues and Times of shape (rows,), optional
            As in `fit`. With either, a `BayesFusion` that was fitted on recordings fuses the rows over time.
        look_ahead : bool, default True
            Over time, whether to smooth over the whole recording. If False, each answer uses only the rows up to it.

        Returns
        -------
        float
            From 0 to 1.
        """
        with self._read(X) as batch:
            labels = read_labels(y, batch)
            known = labels.present()
            best = self._engine_for(batch, sequences, times, look_ahead).ranked(batch, 1)[1][known, 0]
        right = self.classes_[best].astype(object) == labels.values[known]
        if hierarchy := self.model_.hierarchy:
            right = hierarchy.covers(labels.values[known])[best, np.arange(len(best))]
        return float(np.average(right, weights=read_weights(sample_weight, batch)[known]))

    def top(self, X: SourceData, n: int = 5) -> xr.Dataset:
        """Return the most probable classes of each row.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        n : int, default 5
            How many classes to return, if there are that many.

        Returns
        -------
        Dataset
            `label` and `probability`, over `sample` and `rank`. Ranks start from 1.
        """
        require_count(n, "n")
        with self._read(X) as batch:
            probability, order = self._engine.ranked(batch, n)
            probability = allowing_for_unknown(probability, self.model_, batch)
        variables = {
            "label": labels_variable(("sample", "rank"), self.classes_[order]),
            "probability": (("sample", "rank"), np.take_along_axis(probability, order, axis=1)),
        }
        return xr.Dataset(variables, {"rank": 1 + np.arange(order.shape[1])}).assign_coords(batch.coordinate())

    def marginals(self, X: SourceData) -> xr.Dataset:
        """Return the posterior of each node that is neither the class nor a source.

        Those are the other nodes of a `structure`, and the coarser levels of a hierarchy. The levels of a mapping are
        called "level_1", which is the coarsest, "level_2" and so on.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.

        Returns
        -------
        Dataset
            One variable for each node, over `sample` and `<node>_state`.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> hierarchy = {"broadleaf": ["elm"], "conifer": ["pine"]}
        >>> fusion = cs.BayesFusion().fit(X, np.array(["elm", "pine"])[y], classes=hierarchy)
        >>> fusion.marginals({"a": [3.1]})["level_1"].idxmax("level_1_state").item()
        'conifer'
        """
        model = self._fitted()
        if not model.hidden:
            raise ValueError("This fusion has no further nodes. Give it a structure, or a hierarchy as classes.")
        with self._read(X) as batch:
            parts = self._engine.marginals(batch)
            if model.hierarchy:
                probability = allowing_for_unknown(self._engine.probabilities(batch), model, batch)
                for node in map(model.network.numbers.__getitem__, model.hierarchy.levels[::-1]):
                    parts[node] = probability @ model.hierarchy.covers(model.network.states[node])
        return distributions(model.network, list(parts), list(parts.values()), "sample").assign_coords(
            batch.coordinate()
        )

    def suspect(self, result: xr.Dataset) -> xr.DataArray:
        """Name the source that the others contradict in each row.

        A weak source has a high `fault` even when it agrees with the others. So the suspect is the source whose `fault`
        has risen furthest from its usual value towards 1. It must be more than halfway there, and further than in all
        but a few per cent of the training rows, so that a suspect can serve as an alarm.

        Parameters
        ----------
        result : Dataset
            A result of this fusion's `infer`.

        Returns
        -------
        DataArray over `sample`
            A source's name, or None.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(3, size=300)
        >>> fusion = cs.BayesFusion().fit({name: rng.normal(4.0 * y) for name in "abc"}, y)
        >>> result = fusion.infer({"a": [0.0, 0.0], "b": [0.1, 8.0], "c": [-0.2, -0.2]})
        >>> fusion.suspect(result).values.tolist()
        [None, 'b']
        """
        trust = self._fitted().trust
        fault = result["fault"].transpose(..., "source")
        doubts = doubt(fault.to_numpy(), trust)
        # The threshold was computed by other code with other rounding, and a tie with it must not raise an alarm.
        doubts = np.where(doubts > trust.alarm + 1e-9, doubts, 0)
        if "health" in result:
            # Over time, `fault` is the probability of a lasting failure, which is low even for a weak source.
            doubts = np.where(fault > 0.5, fault, 0)
        names = np.array([*self.sources_, None])[np.where(doubts.any(axis=-1), doubts.argmax(axis=-1), -1), ...]
        layout = fault.isel(source=0, drop=True)
        return xr.Dataset({"suspect": labels_variable(tuple(map(str, layout.dims)), names)}, layout.coords)["suspect"]

    def source_probabilities(self, X: SourceData) -> xr.DataArray:
        """Return each source's own class probabilities, before any calibration.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.

        Returns
        -------
        DataArray over `sample`, `source` and `label`
            It is NaN where a source is missing.
        """
        with self._read(X) as batch:
            reports = self.model_.reports(batch)
        values = np.where(reports.present[..., None], reports.probabilities, np.nan).swapaxes(0, 1)
        coordinates = {"source": list(self.sources_), "label": self.classes_}
        return xr.DataArray(values, coordinates, ("sample", "source", "label")).assign_coords(batch.coordinate())

    def summary(self, X: "SourceData | None" = None) -> xr.Dataset:
        """Describe each source and, given new rows, test whether it has drifted or begun to fail.

        Parameters
        ----------
        X : SourceData, optional
            New rows to compare with those of training. They need no labels.

        Returns
        -------
        Dataset over `source`
            - `kind`, and the number of training `rows` in which the source reported.
            - `accuracy` and `auc`: of the source alone, on held-out rows.
            - `gain`: the rise in held-out log loss without it. It is near 0 for a useless or a redundant source.
            - `nu`: its tempering exponent with all sources present.
            - `fault_rate`: the observed rate of reports that are unrelated to the class.
            - `allowance`: its contamination rate, which is the assumed rate of future faults.

            With `X`, there are also:

            - `missing`: the fraction of rows without a reading.
            - `new_faults`: the fraction of its reports that have become unrelated to the class since training.
            - `failing`: whether that fraction is significant. `moved`: whether its reports have drifted.
            - The attributes `shift`, which is what `adapt` would find, and `class_mix`, the estimated prevalence of
              each class, which holds if no source has drifted.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(X, y)
        >>> fusion.summary()["kind"].values.tolist()
        ['Measurement', 'Measurement', 'Measurement']
        """
        model = self._fitted()
        self._merits = self._merits or diagnosis.merits(model.parameters, self.training_.held_out().labelled())
        by_source = {
            "kind": [type(source).__name__ for source in model.sources.values()],
            "rows": self.training_.rows.rows_seen,
            **self._merits,
            "nu": model.trust.nu_all,
            "fault_rate": model.trust.fault_rate,
            "allowance": model.trust.allowance,
        }
        attributes = {}
        if X is not None:
            with self._read(X) as batch:
                changes, finding = self._watch.changes(batch)
            by_source |= changes
            attributes = {
                "shift": finding.shift,
                "class_mix": dict(zip(model.classes.tolist(), finding.mix.tolist(), strict=True)),
            }
        variables = {name: ("source", np.array(values)) for name, values in by_source.items()}
        return xr.Dataset(variables, {"source": list(model.sources)}, attributes)

    def raters(self) -> xr.Dataset:
        """Return the error rates of each rater in a `Crowd`, and of each source that is a column of votes.

        The rates of a rater with few answers are shrunk towards those of a typical rater.

        Returns
        -------
        Dataset over `rater`, the true `label` and the `answer`
            - `answers` and `accuracy`: how many answers each rater gave, and the fraction that are right.
            - `confusion`: the probability of each answer, given the true class.
            - `sensitivity` and `specificity`: the probability of naming a class when it is true, and of not naming it
              when it is false.
            - `prevalence`: the frequency of each class.
            - `is_rule`: whether the rater is a labelling rule. A rule abstains in the rest of each row of `confusion`,
              and its `accuracy` counts only the rows in which it fires.
        """
        return describe_raters(self._fitted(), self.training_)

    def prevalence(
        self, X: SourceData, y: "Targets | None" = None, level: float = 0.9, *, sample_weight: "RowValues | None" = None
    ) -> xr.DataArray:
        """Estimate the frequency of each class, with a confidence interval that holds however biased the sources are.

        The method is prediction-powered inference (Angelopoulos, Duchi and Zrnic, 2023): the sources narrow the
        interval that the labels alone would give.

        Parameters
        ----------
        X : SourceData
            Rows drawn independently from the population of interest. Those of `fit` will do.
        y : Targets of shape (rows,), optional
            The labels of a random sample of those rows, and None elsewhere.
        level : float, default 0.9
            The confidence level.
        sample_weight : RowValues of shape (rows,), optional
            How many rows each row counts for.

        Returns
        -------
        DataArray over `label` and `bound`
            The bounds are "lower", "estimate" and "upper". With no labels, or with labels that fail a test of being a
            random sample, the outer two are NaN, and a warning and the attribute `note` say why.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(X, y)
        >>> some = np.where(np.arange(200) < 60, y, np.nan)
        >>> lower, _, upper = fusion.prevalence(X, some).sel(label=1).values
        >>> bool(lower < y.mean() < upper)
        True
        """
        with self._read(X) as batch:
            return prevalence(self.model_, self.training_, batch, y, sample_weight, level)

    def predict_set(self, X: SourceData, coverage: float = 0.95, *, by_class: bool = False) -> xr.DataArray:
        """Return a conformal prediction set for each row.

        The sets are calibrated on held-out training rows with the same sources missing. The guarantee is marginal: it
        is an average over rows that are exchangeable with those of training. The first call takes a few times as long
        as learning trust did.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        coverage : float, default 0.95
            The fraction of rows whose set is to hold the true class.
        by_class : bool, default False
            Whether to guarantee that coverage within each class, which protects rare classes and gives larger sets.

        Returns
        -------
        DataArray of bool over `sample` and `label`
            A set always holds the most probable class. A row that is not `recognised` gets every class.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(X, y)
        >>> fusion.predict_set({"a": [-1.0, None]}, coverage=0.9).values.tolist()
        [[True, False], [True, True]]
        """
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise ValueError(f"coverage is {show(coverage)}. Give a share between 0 and 1, such as 0.95.")
        batch = self._read(X)
        if not (self.training_.rows.labels >= 0).any():
            raise ValueError(
                "predict_set calibrates on labelled rows, and this fusion has none. Use partial_fit(X, y)."
            )
        present = np.empty((len(self.sources_), batch.rows), dtype=bool)
        with batch:
            probability = self._engine.probabilities(batch, present)
            found = recognise(self.model_, batch)
        if self._sets is None:
            self._sets = sets.Calibration(cross_fitted(self.model_, self.training_, self._relearned), self.training_)
        least = self._sets.thresholds(present, coverage, by_class=by_class)
        chosen = sets.members(probability, least)
        if found:
            chosen[found.refused] = True
        return xr.DataArray(chosen, batch.coordinate(label=self.classes_), ("sample", "label"))

    def plan(
        self, prices: Mapping[Any, float], *, budget: float | None = None, error_cost: "float | Costs | None" = None
    ) -> Plan:
        """Learn which source to query next in each row, and when to stop, from the held-out reports of `fit`.

        Parameters
        ----------
        prices : mapping
            From a source to its price. A source that is left out is free. The price of a tuple of sources is a fee
            that they share: it is paid once in a row, on top of their own prices.
        budget : float, optional
            The mean price of a row, within which the plan minimises the mistakes.
        error_cost : float or Costs, optional
            The cost of a mistake, or of each kind of mistake as in `decide`. Without a budget, the plan minimises
            prices plus costs. With one, this says which mistakes matter most.

        Returns
        -------
        Plan
        """
        return make_plan(self._fitted(), self.training_.held_out().labelled(), prices, budget, error_cost)

    def _read_to_answer(self, X: SourceData) -> Batch:
        """Read the rows, and arrange a warning if they are a large batch that is unlike those of training."""
        batch = self._read(X)
        if batch is not X:
            batch.ledger.remarks += self._watch.remarks(batch)
        return batch
