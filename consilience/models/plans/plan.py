"""A plan, and how it is followed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.aliases import RowValues, SourceData
from consilience.core.arguments import per_row
from consilience.core.batch import Batch, Column
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Ledger
from consilience.core.wording import require_count, require_known, show
from consilience.models.data.costs import cost_matrix
from consilience.models.data.inputs import no_readings
from consilience.models.engines.base import Engine
from consilience.models.engines.choice import engine_of
from consilience.models.model import FittedModel
from consilience.models.plans.asking import Service
from consilience.models.plans.learning import Planner, context, context_sources
from consilience.models.plans.policy import STOP, Policy, features
from consilience.models.plans.prices import Prices, is_amount
from consilience.models.trust.reports import Reports

#: The names of sources, or a flag for each row under each name.
Asked: TypeAlias = "Collection[str] | Mapping[str, RowValues] | pd.DataFrame"

_CURVE_POINTS = 20


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Plan:
    """A policy that says which source to ask next in each row, and when to stop. Make one with `Fusion.plan`.

    It is learned by backward induction on the out-of-fold reports of `fit`. `save` stores it with its model.

    Attributes
    ----------
    expected_spent : float
        The mean price per row, on the validation sample.
    expected_accuracy : float
        The accuracy on the same rows.

    Examples
    --------
    The laboratory test is bought only where the cheap strip is ambiguous:

    >>> import numpy as np, consilience as cs
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(2, size=400)
    >>> X = {"strip": rng.normal(2.0 * y), "lab": rng.normal(5.0 * y)}
    >>> plan = cs.BayesFusion.naive().fit(X, y).plan({"strip": 1, "lab": 30}, budget=10)
    >>> plan.next({"strip": [None, -2.0, 1.0]}).tolist()
    ['strip', None, 'lab']
    >>> plan.run({"strip": [-2.0, 1.0], "lab": lambda rows: [5.0] * len(rows)})["spent"].values.tolist()
    [1.0, 31.0]
    """

    model: FittedModel
    prices: Prices
    cost: Floats
    policy: Policy
    expected_spent: float
    expected_accuracy: float
    points: Floats
    alone: Floats

    def __repr__(self) -> str:
        spent = f"{self.expected_spent:.3g} a row, of {self.prices.fees.sum():.3g} for all sources"
        return f"<Plan: right on {self.expected_accuracy:.1%} of rows for {spent}>"

    def curve(self) -> xr.Dataset:
        """Return the accuracy that other budgets would give on the validation sample.

        Returns
        -------
        Dataset
            `spent` and `accuracy` over `point`, in order of rising price, and each source's `price` and
            `accuracy_alone` over `source`. `experiments.plots.spending` draws it.
        """
        variables = {
            "spent": ("point", self.points[:, 0]),
            "accuracy": ("point", self.points[:, 1]),
            "price": ("source", self.prices.spent(np.eye(len(self.alone), dtype=bool))),
            "accuracy_alone": ("source", self.alone),
        }
        return xr.Dataset(variables, {"source": list(self.model.sources)})

    def next(self, X: SourceData, asked: "Asked | None" = None) -> Array:
        """Choose the source to ask next in each row.

        Parameters
        ----------
        X : SourceData
            The readings so far, with the others missing. `{}` is one row of which nothing is known.
        asked : str, list of str, mapping or DataFrame, optional
            The sources that were asked and gave no reading, so that they are not asked again. Names apply to all rows.
            A mapping or DataFrame gives flags of shape (rows,) under each name.

        Returns
        -------
        ndarray of shape (rows,)
            The name of the source, or None where the plan stops.
        """
        names = list(self.model.sources)
        batch = no_readings(pd.RangeIndex(1)) if isinstance(X, dict) and not X else self.model.read(X)
        given = np.zeros((batch.rows, len(names)), dtype=bool)
        if asked is not None:
            listed = [asked] if isinstance(asked, str) else asked
            flags = dict(asked.items()) if isinstance(asked, Mapping | pd.DataFrame) else dict.fromkeys(listed, True)
            require_known(flags, names, noun="source", where="asked")
            for name, flag in flags.items():
                aligned = per_row(flag, "asked", batch).values if isinstance(flag, pd.Series) else flag
                given[:, names.index(name)] = aligned
        with batch:
            return np.array([*names, None])[self._next(batch, given)]

    def run(self, X: SourceData, *, index: "RowValues | int | None" = None, batch_size: int = 256) -> xr.Dataset:
        """Follow the plan in every row, and fuse the readings that it buys.

        Parameters
        ----------
        X : SourceData
            The readings, of which the plan uses only those that it asks for. In a dict, any source may be a function
            instead. It gets the index of the rows that need the source, and returns one reading for each. If it raises,
            the batch is halved and sent again, until only the rows that fail are missing. After 32 consecutive failures
            it is not called again. A row is paid for each time that it is sent.
        index : array-like of shape (rows,) or int, optional
            The rows' index, or their number. It is required if every source is a function, and otherwise must match
            `X`.
        batch_size : int, default 256
            The largest number of rows in one call to a function.

        Returns
        -------
        Dataset
            That of `infer`, with the price `spent` (sample) and the flags `asked` and `failed` (sample, source). The
            `decision` is the class with the least expected cost.
        """
        require_count(batch_size, "batch_size")
        names = list(self.model.sources)
        given = X if isinstance(X, dict) else {}
        functions = {name: value for name, value in given.items() if callable(value)}
        require_known(functions, names, noun="source", where="X")
        whole = self._rows({name: given[name] for name in given if name not in functions} if functions else X, index)
        services = {name: Service(name, function, whole.index, batch_size) for name, function in functions.items()}
        # A source that is neither in the table nor a function cannot be asked, and is not paid for.
        absent = np.array([name not in whole.columns and name not in services for name in names])
        asked = np.zeros((whole.rows, len(names)), dtype=bool)
        open_rows = np.arange(whole.rows)
        while len(open_rows):
            known = self._bought(whole, services, asked).take(open_rows)
            wanted = self._next(known, asked[open_rows] | absent, quiet=True)
            open_rows, wanted = open_rows[wanted != STOP], wanted[wanted != STOP]
            asked[open_rows, wanted] = True
            for name, service in services.items():
                service.ask(open_rows[wanted == names.index(name)])
        bought = self._bought(whole, services, asked)
        failed = np.zeros_like(asked)
        sent = asked.astype(int)
        for name, service in services.items():
            failed[:, names.index(name)] = service.failed
            sent[:, names.index(name)] = service.sent
            service.note_failures(bought.ledger)
        with bought:
            result = self._engine.infer(bought)
        if not np.array_equal(self.cost, self.cost.max() * (1 - np.eye(len(self.cost)))):
            decided = self.model.classes[(result["probability"].to_numpy() @ self.cost).argmin(axis=1)]
            result["decision"] = labels_variable("sample", decided)
        by_source = "sample", "source"
        spent = sum(self.prices.spent(sent > times) for times in range(sent.max(initial=1)))
        return result.assign(spent=("sample", spent), asked=(by_source, asked), failed=(by_source, failed))

    @cached_property
    def _engine(self) -> Engine:
        return engine_of(self.model)

    @cached_property
    def _context(self) -> list[int]:
        return context_sources(self.model)

    def _rows(self, table: Any, index: Any) -> Batch:
        is_count = isinstance(index, int | np.integer)
        if not isinstance(table, dict) or table:
            batch = self.model.read(table)
            if index is not None and not (index == batch.rows if is_count else batch.index.equals(pd.Index(index))):
                raise ValueError("index= differs from the rows of X. Leave it out, or select those rows from X.")
            return batch
        if index is None:
            raise ValueError("Every source is a function, so say which rows there are: give index=, or their number.")
        index = pd.RangeIndex(index) if is_count else pd.Index(index)
        return no_readings(index)

    def _bought(self, whole: Batch, services: Mapping[str, Service], asked: Booleans) -> Batch:
        """Return the batch with every reading that was not asked for made missing."""
        columns: dict[Any, Column] = {}
        for at, name in enumerate(self.model.sources):
            column = services[name].column() if name in services else whole.columns.get(name)
            if column is not None and asked[:, at].any():
                order = np.arange(whole.rows) if column.order is None else column.order
                columns[name] = replace(column, order=np.where(asked[:, at], order, -1))
        return replace(whole, columns=columns, ledger=Ledger("Source", whole.ledger.index))

    def _next(self, batch: Batch, asked: Booleans, *, quiet: bool = False) -> Integers:
        names = list(self.model.sources)
        present = np.empty(asked.shape[::-1], dtype=bool)
        batch.ledger.quiet = quiet
        probability = self._engine.probabilities(batch, present)
        # A reading that the fusion ignores, such as one that is out of distribution, has still been bought.
        for at in np.flatnonzero(~present.all(axis=1)).tolist():
            if names[at] in batch.columns:
                present[at] = batch.readings(names[at]).present()
        reports = {at: self.model.report(at, names[at], batch, slice(0, batch.rows)) for at in self._context}
        described = features(probability, self.cost, context(self.model, reports, present, batch.rows))
        return self.policy.sources(asked | present.T, described)


def make_plan(model: FittedModel, reports: Reports, prices: Any, budget: float | None, error_cost: Any) -> Plan:
    """Learn a plan from the labelled, out-of-fold `reports`. `Fusion.plan` describes the other arguments."""
    if not len(reports.labels):
        raise ValueError("A plan is learned from labelled rows, and this fusion has none. Use partial_fit(X, y).")
    if budget is None and error_cost is None:
        raise ValueError("Give a budget, the mean price of a row, or an error_cost, the price of a mistake.")
    if budget is not None and not is_amount(budget):
        raise ValueError(f"budget is {show(budget)}. Give the mean price of a row, 0 or more.")
    priced = Prices.of(prices, list(model.sources))
    classes = model.classes.tolist()
    if error_cost is not None and not isinstance(error_cost, Collection) and not is_amount(error_cost):
        raise ValueError(f"error_cost is {show(error_cost)}. Give the price of a mistake, or one for each kind.")
    cost = error_cost * cost_matrix(None, classes) if is_amount(error_cost) else cost_matrix(error_cost, classes)
    cost = cost if cost.any() else np.finfo(float).eps * cost_matrix(None, classes)
    planner = Planner(model, reports, priced, cost)
    chosen = planner.at(1.0) if budget is None else planner.within(budget)
    outcomes = [chosen, *map(planner.at, planner.multipliers(_CURVE_POINTS))]
    return Plan(
        model=model,
        prices=priced,
        cost=cost,
        policy=chosen.policy,
        expected_spent=float(chosen.spent),
        expected_accuracy=float(chosen.accuracy),
        points=np.unique([(one.spent, one.accuracy) for one in outcomes], axis=0),
        alone=np.array(list(map(planner.alone, range(len(model.sources))))),
    )
