"""A source that reports one of a few values."""

from collections.abc import Sequence
from copy import copy
from itertools import compress, count
from typing import Any, Self

import numpy as np
import pandas as pd
from array_api_compat import array_namespace

from consilience.core.numerics import MISSING, UNKNOWN, Array, Booleans, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import stored_estimator
from consilience.core.states import StateCoder
from consilience.core.wording import listing, require_known, show
from consilience.models.constants import STRONG_EVIDENCE
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.centres import LEAST_ROWS
from consilience.models.sources.known import PseudoCount, is_table, read_known

MAX_STATES = 10_000
_SILENT = "(silent)"
#: In an exported file, this stands for all the rare values.
POOLED = "(other)"


@stored_estimator(
    lambda source: source.states_ is None or len(source.states_) == len(source.values_) + source.silent_,
    state_names="states_",
    seen="_coder",
    rows="_rows",
    silent="silent_",
    abstentions="_abstentions",
    hierarchy="hierarchy_",
)
class Category(Source):
    """A vote, or any other categorical reading.

    NaN and None are missing. A value that was neither declared nor seen in `fit` is flagged `unfamiliar`, and counts as
    missing too. The exception is a voter's first vote for a class, which is as reliable as its other votes. A value
    that is not a class, such as -1 for an abstention, is a state whose meaning is learned from the labels. In a fit
    without labels, an abstention counts as missing.

    Parameters
    ----------
    states : sequence, optional
        The possible values. By default, those seen in `fit`.
    pseudo_count : float or table of shape (classes, states), optional
        Added to the count of each value in each class, so that an unseen pair is not impossible. By default it is
        learned. A table holds counts known from elsewhere, as from `pandas.crosstab(y, votes)`. It may be a DataFrame,
        a nested mapping or an array.
    smoothing : float, default 0
        The probability that a reading is really one of the other values. Buonanno et al. (2021) use 1e-5.

    Attributes
    ----------
    values_ : list
        The values that the fitted source accepts.

    Examples
    --------
    The dog barked at three of four strangers and at one of four friends, so a bark gives odds of 3 to 1.

    >>> from consilience import BayesFusion
    >>> X = {"dog": ["bark", "bark", "bark", "wag", "bark", "wag", "wag", "wag"]}
    >>> fusion = BayesFusion.naive({"dog": Category(pseudo_count=0)}).fit(X, ["stranger"] * 4 + ["friend"] * 4)
    >>> fusion.classes_.tolist(), fusion.predict_proba({"dog": ["bark"]}).round(2)
    (['friend', 'stranger'], array([[0.25, 0.75]]))
    """

    threadsafe = worded = exact_states = True
    _abstentions: tuple[int, ...] = ()
    #: The unweighted number of training rows with each of `values_`. Files of formats 1 and 2 do not store it.
    _rows: Integers | None = None

    def __init__(
        self, states: Sequence[Any] | None = None, *, pseudo_count: PseudoCount = None, smoothing: float = 0.0
    ) -> None:
        self.states = states
        self.pseudo_count = pseudo_count
        self.smoothing = smoothing

    def fit(self, readings: Readings, training: Training) -> Self:
        values = readings.single()
        if self.states is None:
            states = distinct_values(values[readings.present() & (training.weights > 0)])
            if is_table(self.pseudo_count):
                named = self._known(training.classes, f"source {show(readings.name)}").columns
                states = distinct_values(np.array([*states, *named], dtype=object))
        else:
            states = [state.item() if isinstance(state, np.generic) else state for state in self.states]
            if isinstance(self.states, str) or len(set(states)) < len(states) or any(map(pd.isna, states)):
                readings.refuse(f"is declared with the states {self.states!r}. Give a list of distinct values, no NaN.")
        if len(states) > MAX_STATES:
            readings.refuse(
                f"has {len(states):,} different values; the limit is {MAX_STATES:,}. If it is a number, declare it as "
                "Measurement(); if it is an identifier, leave it out."
            )
        self._coder = StateCoder(states)
        self._abstentions = ()
        if self.states is not None:
            mend = f"Its states are {listing(states)}. Add the value to them, or mark the row missing."
            readings.reject(self._coder.encode(values)[0] == UNKNOWN, mend)
        # A labelling rule gives the same vote whenever it fires, so its only information is how often it fires in each
        # class. Its missing readings therefore get a state of their own.
        classes = training.classes.tolist()
        named = [state for state in states if state in classes]
        has_missing = not readings.present().all()
        is_partial = training.steady and 0 < len(named) < len(classes) and self._is_voter(values, training)
        self.silent_ = is_partial and has_missing and named == states
        coarse = set(training.hierarchy.coarse_names if training.hierarchy else ()).intersection(states)
        self.hierarchy_ = training.hierarchy if coarse else None
        not_classes = [at for at, state in enumerate(states) if state not in named and state not in coarse]
        # Without labels, the meaning of an abstention cannot be learned, so it counts as missing.
        if 0 < 2 * len(not_classes) <= len(states) and not (training.labelled.any() or is_table(self.pseudo_count)):
            self._abstentions = tuple(not_classes)
            self.silent_ = True
        # A voter may later vote for a class that it has not yet named, so all classes become states. A labelling rule,
        # which names one class or abstains, is not expected to.
        is_rule = len(named) == 1 and (has_missing or bool(not_classes))
        is_default = self.states is None and self.pseudo_count is None
        if is_partial and not is_rule and is_default and len(not_classes) <= len(named):
            self._coder = StateCoder([*states, *(label for label in classes if label not in named)])
        self._rows = self._counted(values[training.weights > 0])
        return self._named()

    def _counted(self, values: Array) -> Integers:
        codes = self._coder.encode(values)[0]
        return np.bincount(codes[codes >= 0], minlength=len(self.values_))

    def rare(self, classes: Array, counts: Floats) -> Booleans:
        """Mark the values seen in too few rows to be exported. The weighted `counts` stand in if `_rows` is None."""
        rows = counts if self._rows is None else self._rows
        names = {*classes.tolist(), *(self.hierarchy_.coarse_names if self.hierarchy_ else ())}
        # A value that was declared but never seen reveals nothing about any row.
        declared = self.states is not None or is_table(self.pseudo_count) or not self._coder.states
        return (rows < LEAST_ROWS) & ((rows > 0) | (not declared)) & [value not in names for value in self.values_]

    def pooled(self, rare: Booleans) -> Self:
        """Return a copy in which one last value replaces all the `rare` ones."""
        pooled, kept = copy(self), list(compress(self.values_, ~rare))
        name = next(name for more in count() if (name := POOLED + "*" * more) not in kept)
        pooled._coder, pooled._rows = StateCoder([*kept, name]), None
        # Values that counted as missing still do.
        void = np.isin(np.arange(len(rare)), self._abstentions)
        pooled._abstentions = tuple(np.flatnonzero([*void[~rare], void[rare].any()]).tolist())
        return pooled._named()

    def _named(self) -> Self:
        self.states_ = [*self.values_, *[_SILENT] * self.silent_]
        return self

    def _is_voter(self, values: Array, training: Training) -> bool:
        """Return whether the values agree with the labels significantly, unlike codes that only look like classes."""
        classes = training.classes.tolist()
        named = StateCoder(classes).encode(values)[0]
        rows = training.labelled & (named >= 0)
        if len(np.unique(named[rows])) < 2:
            return True
        # This tests Cohen's kappa against 0, on the rows in which the source names a class.
        named, truth = named[rows], training.labels[rows]
        said, true = (np.bincount(labels, minlength=len(classes)) / len(truth) for labels in (named, truth))
        by_chance = said @ true
        variance = np.maximum(by_chance + by_chance**2 - (said * true) @ (said + true), 0) / len(truth)
        return bool(np.mean(named == truth) - by_chance > STRONG_EVIDENCE * np.sqrt(variance))

    @property
    def void_codes_(self) -> Sequence[int]:
        """The positions in `values_` that count as missing."""
        return self._abstentions if self._coder.states else (0,)

    @property
    def values_(self) -> list[Any]:
        # A network node needs at least one state, even if the source was missing in every training row.
        return self._coder.states or ["unheard"]

    def known_table(self, classes: Array) -> Floats | None:
        if not is_table(self.pseudo_count):
            return None
        known = self._known(classes, "a Category")
        require_known(known.columns, self.values_, noun="state", where="The pseudo_count of a Category")
        return known.reindex(columns=self.states_, fill_value=0.0).to_numpy()

    def _known(self, classes: Array, subject: str) -> pd.DataFrame:
        return read_known(
            self.pseudo_count, classes.tolist(), classes.tolist() if self.states is None else self.states, subject
        )

    def typical_readings(self) -> Sequence[Any]:
        return [*self.values_, *[None] * self.silent_]

    def fit_report(self, readings: Readings, training: Training) -> Integers:
        return self.fit(readings, training).report_held_out(readings)

    def report_held_out(self, readings: Readings) -> Integers:
        codes = self.report(readings)
        return np.where(codes >= 0, codes, len(self.values_)) if self.silent_ else codes

    def extended(self, readings: Readings) -> Self:
        values = readings.single()
        new = distinct_values(values[self._coder.encode(values)[0] == UNKNOWN])
        extended = copy(self)
        if self.states is None and new and len(self.values_) + len(new) <= MAX_STATES:
            extended._coder = StateCoder([*self._coder.states, *new])
        if self._rows is not None:
            extended._rows = extended._counted(values)
            extended._rows[: len(self._rows)] += self._rows
        return extended._named()

    def report(self, readings: Readings) -> Integers:
        values = readings.single()
        codes, any_unknown = self._coder.encode(values)
        if any_unknown:
            unknown = codes == UNKNOWN
            problem = "reported {values} in {rows}, which it never did in fit. Those readings count as missing."
            readings.set_aside(unknown, problem, pd.unique(values[unknown])[:100].tolist())
            codes[unknown] = MISSING
        return self.report_array(codes[:, None]) if self._abstentions else codes

    def report_array(self, values: Any) -> Any:
        # An exported graph takes each reading as its position in `values_`.
        xp = array_namespace(values)
        positions = values[:, 0]
        usable = (positions >= 0) & (positions < len(self.values_)) & (xp.floor(positions) == positions)
        for code in self.void_codes_:
            usable = usable & (positions != code)
        return xp.astype(xp.where(usable, positions, MISSING), xp.int64)

    def reference_report(self, readings: Readings) -> int:
        value = readings.single()[0]
        position = MISSING if pd.isna(value) or value not in self.values_ else self.values_.index(value)
        return MISSING if position in self.void_codes_ else position

    def description(self, name: str, classes: Array) -> dict[str, Any]:
        return {"fields": [name], "states": self.values_, "example": [0]}

    def trial_readings(self, example: Floats, rng: np.random.Generator) -> Floats:
        return rng.integers(len(self.values_), size=example.shape).astype(float)

    def votes(self, readings: Readings) -> list[Readings]:
        return [readings]

    def known_values(self) -> list[Any]:
        return self.values_


def distinct_values(values: Array) -> list[Any]:
    """Return the sorted distinct values. Integers that a NaN turned into floats become integers again."""
    distinct = [value.item() if isinstance(value, np.generic) else value for value in pd.unique(values).tolist()]
    distinct = [int(value) if isinstance(value, float) and value.is_integer() else value for value in distinct]
    return sorted(distinct, key=lambda value: (0, value, "") if isinstance(value, int | float) else (1, 0, str(value)))
