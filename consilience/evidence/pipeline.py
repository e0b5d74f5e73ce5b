"""Combine batches of class probabilities as belief functions, by the fastest exact method for the settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from consilience.core.chunks import for_chunks
from consilience.core.compiling import Kernels
from consilience.core.numerics import LOWEST_LOG, Booleans, Floats, log_of
from consilience.core.readings import Ledger
from consilience.core.states import state_array
from consilience.core.wording import require_choice, require_count
from consilience.evidence import approximation as approximations
from consilience.evidence import bitsets, folds, tuples
from consilience.evidence.chains import KLX_LOSS, Approximation, chains_of, contours_of
from consilience.evidence.construction import Construction, from_probabilities
from consilience.evidence.correction import discount
from consilience.evidence.mass import Mass, TotalConflictError, on_one_frame
from consilience.evidence.options import TUPLE_RULES, Rule, rule_named
from consilience.evidence.tuples import BELIEF, PIGNISTIC, PLAUSIBILITY, encoded, shares

DEFAULT_BUDGET = 100_000
TOTAL_CONFLICT = "The sources are in total conflict in {rows}. Those rows are answered as if no source had reported."
# The cautious and the bold rule are undefined unless each source leaves some mass uncommitted.
_LEAST_DISCOUNT = 1e-6
# The kernel for nested sets is faster than folding up to about this many grid cells.
_SMALL_GRID = 3000
# The results are normalised at the end, so here the conjunctive rule equals Dempster's.
_FOLDS = {
    "conjunctive": folds.DEMPSTER,
    "dempster": folds.DEMPSTER,
    "yager": folds.CONJUNCTIVE,
    "florea": folds.CONJUNCTIVE,
    "disjunctive": folds.DISJUNCTIVE,
    "average": folds.AVERAGE,
    "murphy": folds.MURPHY,
    "cautious": folds.CAUTIOUS,
    "bold": folds.BOLD,
}
_ALWAYS_AFFORDABLE = "dempster_contour", "average"
_NESTED_KERNELS = Kernels("consilience.evidence.kernels.nested", cost=100)
_BITSET_KERNELS = Kernels("consilience.evidence.kernels.bitsets", cost=16)
# NumPy's cost for one combination of sets, in the units of `Kernels.for_work`.
_WORK_OF_A_COMBINATION = 8
# Scores written with few digits may miss a sum of 1 by this much. They are then rescaled.
_SUM_TOLERANCE = 0.01

CustomRule = Callable[[list[Mass]], Mass]


class OverBudgetError(ValueError):
    """Raised when a rule would visit more combinations of sets per row than the budget allows."""


@dataclass(frozen=True)
class Pipeline:
    """Converts probabilities to masses, discounts them, keeps `k` focal sets, and combines them. See `plan`."""

    frame: tuple[Any, ...]
    construction: Construction
    approximation: Approximation
    k: int
    rule: Rule | CustomRule

    @property
    def rule_name(self) -> str:
        return self.rule.name if isinstance(self.rule, Rule) else getattr(self.rule, "__name__", "custom")

    @property
    def accumulates(self) -> bool:
        """Whether a duplicated source counts twice. Under the other rules it counts little more than once."""
        return self.rule_name in ("conjunctive", "dempster", "dempster_contour", "murphy")

    def work(self, sources: int) -> int:
        """Return an upper bound on the combinations of sets that one row needs."""
        classes, name = len(self.frame), self.rule.name if isinstance(self.rule, Rule) else "average"
        k = min(self.k, classes + (self.construction == "bayesian"))
        if name in _ALWAYS_AFFORDABLE:
            return sources * k
        grid = (k + 1) ** sources
        if name in TUPLE_RULES:
            return grid
        # Intersecting single classes and the whole frame makes no new set.
        only_single_classes = self.construction == "bayesian" and self.k > classes
        if only_single_classes and name in ("dempster", "conjunctive", "yager", "murphy"):
            return sources * k * k
        # A fold never holds more sets than the frame has subsets.
        held = min(2**classes, (sources * k if name == "murphy" else k) ** sources)
        folded = held * sources * k
        return min(folded, grid) if name in ("dempster", "conjunctive") else folded

    def run(
        self, probabilities: Floats, present: Booleans, reliability: Floats, channels: int
    ) -> tuple[Floats, Booleans]:
        """Fuse (rows, sources, classes) probabilities into (rows, channels, classes), and mark total conflict.

        A row in total conflict, or with no source, is vacuous.
        """
        out = np.empty((len(present), channels, len(self.frame)))
        if not present.all():
            probabilities = np.where(present[..., None], probabilities, 1 / len(self.frame))
        if not isinstance(self.rule, Rule):
            self._run_custom(self.rule, probabilities, present, reliability, out)
        elif self.rule.name == "dempster_contour":
            self._run_contours(probabilities, present, reliability, out)
        elif present.any():
            self._run_named(self.rule, probabilities, present, reliability, out)
        else:
            out[:] = 0
        totals = out[:, PIGNISTIC].sum(axis=1)
        empty = ~(totals > 0)
        out /= np.where(empty, 1, totals)[:, None, None]
        out[empty] = self._vacuous(channels)
        return np.clip(out, 0, 1, out=out), empty & present.any(axis=1)

    def _vacuous(self, channels: int) -> Floats:
        return shares(np.array([float(len(self.frame))]), channels)

    def _run_contours(self, probabilities: Floats, present: Booleans, reliability: Floats, out: Floats) -> None:
        """Under Dempster's rule, the contour of the result is the product c of the sources' contours, rescaled.

        The scale lies between 1 / sum(c) and 1 / max(c), which gives outer bounds on that rule's belief and
        plausibility. No focal set is built, so no approximation is needed.
        """
        logs = log_of(contours_of(probabilities, reliability * present, self.construction)).sum(axis=1)
        upper = np.exp(logs - logs.max(axis=1, keepdims=True, initial=LOWEST_LOG))
        total = np.maximum(upper.sum(axis=1, keepdims=True), 1)
        channels = [upper / total, upper, np.maximum(2 * upper - total, 0)]
        out[:] = np.stack(channels[: out.shape[1]], axis=1)

    def _run_named(
        self, rule: Rule, probabilities: Floats, present: Booleans, reliability: Floats, out: Floats
    ) -> None:
        name, (rows, sources), classes = rule.name, present.shape, len(self.frame)
        work = _WORK_OF_A_COMBINATION * rows * self.work(sources)
        # The bold rule discounts towards the empty set and not the whole frame, which is done further down.
        reliability = np.minimum(reliability, 1 - _LEAST_DISCOUNT) if name == "bold" else reliability
        discounts = np.ones_like(reliability) if name == "bold" else reliability
        if self.construction == "bayesian":
            masses = [self._masses(*row) for row in zip(probabilities, present, discounts, strict=True)]
            packed = bitsets.from_focals([[{} if m is None else m.bits for m in row] for row in masses], classes)
            kernels = _BITSET_KERNELS.for_work(work)
        else:
            chains = chains_of(probabilities, present, discounts, self.construction, self.approximation, self.k)
            grid = (chains.sizes.shape[-1] + 1) ** sources
            if name in TUPLE_RULES or (name in ("dempster", "conjunctive") and grid <= max(_SMALL_GRID, 2**classes)):
                if nested := _NESTED_KERNELS.for_work(work):
                    return nested.combine_nested(chains, encoded(rule), out)
                return tuples.combine_tuples(bitsets.from_chains(chains), encoded(rule), out)
            kernels = _BITSET_KERNELS.for_work(work)
            packed = (kernels or bitsets).from_chains(chains)
        if name in TUPLE_RULES:
            return (kernels or tuples).combine_tuples(packed, encoded(rule), out)
        if name == "bold":
            packed = bitsets.discounted(packed, np.maximum(reliability, _LEAST_DISCOUNT), 0)
        elif name == "cautious":
            packed = bitsets.discounted(packed, np.full_like(reliability, 1 - _LEAST_DISCOUNT), classes)
        return self._fold(rule, (kernels or folds).combine_folded, packed, out)

    def _fold(self, rule: Rule, fold: Callable[..., None], packed: bitsets.Bitsets, out: Floats) -> None:
        fold(packed, _FOLDS[rule.name], out)
        conflict = np.clip(1 - out[:, PIGNISTIC].sum(axis=1), 0, 1)[:, None, None]
        if rule.name == "yager":
            out += conflict * self._vacuous(out.shape[1])
        elif rule.name == "florea":
            united = np.empty_like(out)
            fold(packed, folds.DISJUNCTIVE, united)
            weights = rule.florea_weights(conflict)
            out[:] = weights[0] * out + weights[1] * united

    def _masses(self, probabilities: Floats, present: Booleans, reliability: Floats) -> list[Mass | None]:
        """Build the `Mass` of each source in one row, or None for a missing source."""
        masses: list[Mass | None] = []
        for own, is_present, beta in zip(probabilities, present, reliability, strict=True):
            mass = discount(from_probabilities(own, self.frame, construction=self.construction), beta)
            limits = (1, self.k, KLX_LOSS) if self.approximation == "klx" else (self.k,)
            mass = getattr(approximations, self.approximation)(mass, *limits)
            # The inner approximation of single classes leaves mass on the empty set, which most rules cannot take.
            masses.append(mass.normalised() if is_present and set(mass.bits) != {0} else None)
        return masses

    def _run_custom(
        self, rule: CustomRule, probabilities: Floats, present: Booleans, reliability: Floats, out: Floats
    ) -> None:
        out[:] = 0
        for row, inputs in enumerate(zip(probabilities, present, reliability, strict=True)):
            if masses := [mass for mass in self._masses(*inputs) if mass is not None]:
                try:
                    fused = rule(masses)
                    if not isinstance(fused, Mass):
                        raise TypeError(f"The rule {self.rule_name} returned a {type(fused).__name__}, not a Mass.")
                    fused = on_one_frame([masses[0], fused])[1].normalised()
                except TotalConflictError:
                    continue
                beliefs = [fused.bits.get(1 << at, 0) for at in range(len(self.frame))]
                out[row] = np.array([fused.pignistic(), fused.contour(), beliefs])[: out.shape[1]]


def plan(
    frame: Sequence[Any],
    sources: int,
    *,
    rule: str | CustomRule,
    options: dict[str, Any],
    construction: Construction,
    approximation: Approximation | None,
    k: int,
    budget: int,
) -> Pipeline:
    """Check the settings, choose the rule if it is "auto", and refuse one that needs more work than the `budget`."""
    require_choice(construction, get_args(Construction), "construction")
    require_choice(approximation, (*get_args(Approximation), None), "approximation")
    require_count(k, "k")
    require_count(budget, "budget")

    def pipeline(chosen: Rule | CustomRule) -> Pipeline:
        return Pipeline(
            tuple(frame), construction, approximation or "summation", k if approximation else len(frame) + 1, chosen
        )

    given = " and ".join(name for name, value in options.items() if value is not None)
    if given and callable(rule):
        raise ValueError(f"A rule of your own is not passed {given}. Bind its options with functools.partial instead.")
    wanted = pipeline(rule if callable(rule) else rule_named("dpcr" if rule == "auto" else rule, **options))
    if wanted.work(sources) <= budget or wanted.rule_name in _ALWAYS_AFFORDABLE or callable(rule):
        return wanted
    dempster, contour = pipeline(rule_named("dempster")), pipeline(rule_named("dempster_contour"))
    affordable = [dempster, contour] if dempster.work(sources) <= budget else [contour]
    if rule == "auto" and given:
        raise OverBudgetError(
            f"On {sources} sources the rule 'auto' is {affordable[0].rule_name!r}, which has no {given}. Leave that "
            "out, or lower k or raise the budget until 'dpcr' fits."
        )
    if rule == "auto":
        return affordable[0]
    # Python refuses to convert an integer of thousands of digits to a string.
    digits = len(str(wanted.work(min(sources, 500))))
    size = f"{wanted.work(sources):,}" if digits <= 12 else f"more than 10^{digits - 1}"
    raise OverBudgetError(
        f"The rule {rule!r} on {sources} sources may need {size} combinations of sets a row; the budget is {budget:,}. "
        f"Lower k, raise the budget, or use the rule {' or '.join(repr(other.rule_name) for other in affordable)}."
    )


def combine_scores(
    probabilities: ArrayLike,
    frame: Sequence[Any] | None = None,
    *,
    rule: str | CustomRule = "auto",
    reliability: ArrayLike = 1.0,
    construction: Construction = "inverse_pignistic",
    approximation: Approximation | None = "summation",
    k: int = 10,
    budget: int = DEFAULT_BUDGET,
    **options: Any,
) -> xr.Dataset:
    """Convert a batch of class probabilities to mass functions, and combine them row by row on several threads.

    Parameters
    ----------
    probabilities : array or DataArray, shape (rows, sources, classes)
        Each source's probabilities, all NaN where it is missing. A DataArray over `sample`, `source` and `label` may
        have those dimensions in any order.
    frame : sequence, optional
        The classes. By default the labels of a DataArray, or 0, 1, ...
    rule : str or callable, default "auto"
        A rule of `combine`, or a function from a list of `Mass` to a `Mass`. "auto" is the first of "dpcr", "dempster"
        and "dempster_contour" that fits the budget.
    reliability : float or array, default 1
        The beta with which each source is discounted. It is broadcast to (rows, sources).
    construction : str, default "inverse_pignistic"
        As in `from_probabilities`.
    approximation : {"summation", "klx", "inner", "outer"} or None, default "summation"
        How each mass function is reduced to `k` focal sets.
    k : int, default 10
        The largest number of focal sets for each source.
    budget : int, default 100_000
        The largest number of combinations of sets per row. A rule that needs more is refused.
    **options
        `alpha`, `delta` or `lam`, as in `combine`.

    Returns
    -------
    xarray.Dataset
        The pignistic `probability`, `belief` and `plausibility` over (sample, label). `total_conflict` marks the rows
        that had to be left vacuous, and the attribute `rule` names the rule that ran.

    Examples
    --------
    >>> combine_scores([[[0.8, 0.2], [0.6, 0.4]]], ["car", "bus"], rule="dempster")["probability"].values.round(2)
    array([[0.84, 0.16]])
    """
    if isinstance(probabilities, xr.DataArray):
        probabilities, frame = _by_name(probabilities, frame)
    probabilities = np.asarray(probabilities, dtype=float)
    if probabilities.ndim != 3 or (frame is not None and len(frame) != probabilities.shape[2]):
        raise ValueError(f"The probabilities have the shape {probabilities.shape}. Give (samples, sources, classes).")
    rows, sources, classes = probabilities.shape
    frame = Mass.vacuous(range(classes) if frame is None else frame).frame
    pipeline = plan(
        frame,
        sources,
        rule=rule,
        options=options,
        construction=construction,
        approximation=approximation,
        k=k,
        budget=budget,
    )
    reliability = np.broadcast_to(np.asarray(reliability, dtype=float), (rows, sources))
    if not ((reliability >= 0) & (reliability <= 1)).all():
        raise ValueError("reliability must be from 0 to 1 everywhere.")
    out, conflict, ledger = np.empty((rows, 3, classes)), np.empty(rows, dtype=bool), Ledger("Source", None)

    def work(chunk: slice) -> None:
        own = probabilities[chunk]
        totals = own @ np.ones(classes)
        present = ~np.isnan(own).all(axis=2) if np.isnan(totals).any() else np.ones(totals.shape, bool)
        is_signed = False if own.min(initial=0) >= 0 else (own < 0).any(axis=2)
        if (bad := present & (is_signed | ~(np.abs(totals - 1) <= _SUM_TOLERANCE))).any():
            row, source = np.argwhere(bad)[0]
            raise ValueError(
                f"Source {source} in row {chunk.start + row} has probabilities that are negative or do not sum to 1. "
                "Correct them, or make all of them NaN if the source is missing."
            )
        out[chunk], conflict[chunk] = pipeline.run(own / totals[..., None], present, reliability[chunk], 3)
        ledger.note(None, TOTAL_CONFLICT, conflict[chunk], chunk.start)

    for_chunks(work, rows, 3 * sources * classes, threaded=not callable(rule))
    ledger.warn()
    channels = {"probability": PIGNISTIC, "belief": BELIEF, "plausibility": PLAUSIBILITY}
    variables = {name: (("sample", "label"), out[:, channel]) for name, channel in channels.items()}
    fused = xr.Dataset(variables, {"label": state_array(frame)}, {"rule": pipeline.rule_name})
    return fused.assign(total_conflict=("sample", conflict))


def _by_name(scores: xr.DataArray, frame: Sequence[Any] | None) -> tuple[xr.DataArray, Sequence[Any] | None]:
    """Put the dimensions in order, and the labels in the frame's order. A frame with other names goes by position."""
    if set(scores.dims) != {"sample", "source", "label"}:
        return scores, frame
    scores = scores.transpose("sample", "source", "label")
    labels = scores.get_index("label").tolist()
    if frame is None:
        return scores, labels
    if len(frame) == len(labels) and set(frame) == set(labels):
        scores = scores.isel(label=[labels.index(label) for label in frame])
    return scores, frame
