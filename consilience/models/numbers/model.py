"""The fitted model of a number, which maps readings to a mixture of Student-t distributions, in the array API."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax
from consilience.core.numerics import Array, Floats
from consilience.core.records import stored
from consilience.inference import student
from consilience.inference.student import FARTHEST, RULED_OUT, Forms, constant

#: Further faults are searched for if a reading is this many standard deviations from the centre, or from the value that
#: the other sources predict for it.
FAR_FROM_CENTRE: Final = 5.0
FAR_FROM_OTHERS: Final = 2.5
#: The only source present in a row gets this fraction of its contamination rate, since nothing can replace it.
ALLOWANCE_ALONE: Final = 0.1

_ROUNDS = 3
# The nonlinear link changes its slope within about this many standard deviations of the number's centre.
_KNEE = 2.0


class Hypotheses(NamedTuple):
    """Hypotheses about which sources are faulty, in rounds. A round has a base set, and that set plus each source.

    `log_weight` and the quadratic `forms` run over all hypotheses. `left_out` has each round's (rows, sources) base
    set.
    """

    log_weight: Any
    forms: Forms
    left_out: list[Any]
    sources: int

    def fault(self, weights: Any) -> Any:
        """Sum, for each source, the (rows, hypotheses) `weights` of the hypotheses in which it is faulty."""
        xp = array_namespace(weights)
        size = 1 + self.sources
        fault = 0.0
        for at, left_out in enumerate(self.left_out):
            own = weights[:, at * size : (at + 1) * size]
            fault = fault + xp.where(left_out, xp.sum(own, axis=1, keepdims=True), own[:, 1:])
        return fault


@stored(
    **dict.fromkeys(("names", "used", "centre", "scale", "fault_rate", "allowance"), "sources"),
    scatter="sources sources",
)
@dataclass(frozen=True, kw_only=True)
class Sources:
    """The joint distribution of the readings: standardised by `centre` and `scale`, they are multivariate Student-t.

    A source that never varied in training is not `used`. `fault_rate` is each source's rate of faults in training, and
    `allowance` is its contamination rate: the assumed rate of further faults.
    """

    names: list[str]
    used: Any
    centre: Any
    scale: Any
    scatter: Any
    dof: float
    fault_rate: Any
    allowance: Any

    @cached_property
    def precision(self) -> Floats:
        return np.linalg.inv(self.scatter)

    def log_odds(self, share: float = 1.0) -> Floats:
        """Return the prior log odds that each source is faulty, using this `share` of its contamination rate."""
        return np.log(1 / ((1 - self.fault_rate) * (1 - share * self.allowance)) - 1)

    def standardised(self, values: Any) -> tuple[Any, Any, Any]:
        """Return standardised readings (0 where unusable), a mask of the usable ones, and one of extreme outliers."""
        xp = array_namespace(values)
        readings = (values - constant(values, self.centre)) / constant(values, self.scale)
        given = ~xp.isnan(readings) & constant(values, self.used)
        present = given & (xp.abs(readings) < FARTHEST)
        return xp.where(present, readings, 0.0), present, given & ~present

    def hypotheses(self, readings: Any, present: Any, directions: Floats) -> Hypotheses:
        """Weigh the hypotheses that no source is faulty, that any one is, and the likeliest with several faults.

        Two faults can mask each other. So each further round leaves out all readings that are far from the centre, or
        else the one that is farthest from the others, and again tries each source that remains.
        """
        xp = array_namespace(readings)
        count = len(self.names)
        precision, directions = constant(readings, self.precision), constant(readings, directions)
        variances = constant(readings, self.scatter.diagonal().copy())
        distances = readings * readings / variances
        ones = xp.ones_like(distances[:1, :]) if isinstance(readings, np.ndarray) else xp.ones_like(distances)
        unrelated = student.log_unrelated(distances, xp.log(variances), ones, self.dof, 1)
        with_others, alone = (constant(readings, self.log_odds(share)) for share in (1.0, ALLOWANCE_ALONE))
        unrelated = unrelated + xp.where(_total(present, xp.ones_like(distances)) > 1, with_others, alone)

        left_out = xp.zeros_like(present)
        # `is_open` marks the rows still being searched, and `is_new` those whose base set no earlier round has tried.
        is_open = is_new = ~left_out[:, :1]
        log_left_out = xp.zeros_like(unrelated[:, :1])
        rounds = []
        for _ in range(_ROUNDS):
            kept = present & ~left_out
            found = _forms_where(is_open, precision, readings, kept, directions)
            logs = student.log_density(found.distance, found.log_determinant, found.columns, self.dof, count)
            logs = logs + log_left_out + xp.concat([xp.zeros_like(unrelated[:, :1]), unrelated], axis=1)
            rounds.append((xp.where(xp.concat([is_new, kept], axis=1) & is_open, logs, RULED_OUT), found, left_out))

            surprise = found.distance[:, :1] - found.distance[:, 1:]
            worst = xp.argmax(surprise, axis=1)[:, None] == constant(readings, np.arange(count))
            far = kept & (distances > FAR_FROM_CENTRE**2)
            far_count = _total(far, xp.ones_like(distances))
            more = far | ((far_count == 0) & kept & worst & (surprise > FAR_FROM_OTHERS**2))
            is_open, is_new, left_out = is_open & xp.any(more, axis=1, keepdims=True), far_count > 1, left_out | more
            if isinstance(is_open, np.ndarray) and not is_open.any():
                break
            # Several outliers may have one cause, such as a logger's missing-value code, so they may count as one
            # fault.
            together = student.log_wild(_total(far, distances), _total(far, xp.log(variances)), far_count, count)
            together, apart = together + float(self.log_odds().mean()), _total(more, unrelated)
            log_left_out = log_left_out + xp.where(is_new & (together > apart), together, apart)
        logs, all_forms, sets = zip(*rounds, strict=True)
        joined = Forms(*(xp.concat(list(parts), axis=1) for parts in zip(*all_forms, strict=True)))
        return Hypotheses(xp.concat(list(logs), axis=1), joined, list(sets), count)


def _total(marked: Any, values: Any) -> Any:
    xp = array_namespace(values)
    return xp.sum(xp.where(marked, values, 0.0), axis=1, keepdims=True)


def _forms_where(rows: Any, precision: Any, readings: Any, present: Any, directions: Any) -> Forms:
    """Return the quadratic forms for the rows in the (rows, 1) mask. NumPy skips the other rows; ONNX computes all."""
    widths = [1] * precision.shape[0]
    if not isinstance(rows, np.ndarray):
        return student.forms(precision, readings, present, directions, widths)
    at = slice(None) if rows.all() else np.flatnonzero(rows)
    found = student.forms(precision, readings[at], present[at], directions, widths)
    whole = Forms(*(np.zeros((len(rows), *part.shape[1:])) for part in found))
    for target, part in zip(whole, found, strict=True):
        target[at] = part
    return whole


class Mixture(NamedTuple):
    """The (rows, hypotheses) `weights`, `means` and `scales` of t distributions, and the (rows, sources) `fault`."""

    weights: Any
    means: Any
    scales: Any
    fault: Any


@stored("NumberModel", lambda model: model.tails in range(2, 65, 2), weights="sources", widths="4", rows="sources")
@dataclass(frozen=True, kw_only=True)
class NumberModel:
    """With all sources present and working, the number is `centre + scale * link(intercept + weights @ x + error)`.

    Attributes
    ----------
    sources
        The model of the standardised readings x, which also predicts any that is missing or faulty.
    bend
        The curvature of the `link`. At 0 the link is the identity.
    widths
        The coefficients of the `variance_terms`, whose weighted sum is the squared scale of the error.
    tails
        The error's degrees of freedom, an even number.
    noise
        The error's typical variance.
    rows, labelled
        The number of training rows in which each source reported, and the number with a label.
    """

    sources: Sources
    centre: float
    scale: float
    bend: float = 0.0
    intercept: float = 0.0
    weights: Any
    widths: Any
    tails: int
    noise: float
    rows: Any
    labelled: int

    @property
    def covariances(self) -> Floats:
        """The covariance of the number with each source, in standardised units."""
        return self.sources.scatter @ self.weights

    def description(self) -> dict[str, Array]:
        """Return the variables of `NumberFusion.summary`, which defines them."""
        sources = self.sources
        slopes = self.covariances / (self.weights @ self.covariances + self.noise)
        errors = sources.scatter - np.outer(slopes, self.covariances)
        gain = slopes * sources.scale / self.scale
        lost = self.weights**2 / sources.precision.diagonal()
        learned = {
            "offset": sources.centre - gain * (self.centre + self.scale * self.intercept),
            "gain": gain,
            "noise": sources.scale * np.sqrt(errors.diagonal()),
            "overlap": np.maximum(1 - 1 / (errors.diagonal() * np.linalg.pinv(errors, hermitian=True).diagonal()), 0),
        }
        return {
            "rows": self.rows,
            **{name: np.where(sources.used, values, np.nan) for name, values in learned.items()},
            "weight": self.weights * slopes / (self.weights @ slopes or 1),
            "worth": np.sqrt(1 + lost / self.noise) - 1,
            "fault_rate": sources.fault_rate,
        }

    def mixture(self, values: Any) -> Mixture:
        """Return the predictive distribution for (rows, sources) readings, which are NaN where missing."""
        xp = array_namespace(values)
        readings, present, absurd = self.sources.standardised(values)
        found = self.sources.hypotheses(readings, present, self.covariances[:, None])
        weights = xp.exp(log_softmax(found.log_weight))
        parts = variance_terms(found.forms, float(self.weights @ self.covariances), self.sources.dof)
        variance = sum(float(width) * part for width, part in zip(self.widths, parts, strict=True))
        means = self.intercept + found.forms.cross[..., 0]
        return Mixture(weights, means, xp.sqrt(variance), xp.where(absurd, 1.0, found.fault(weights)))

    def estimate(self, mixture: Mixture) -> Any:
        """Return the mean of the hypotheses' estimates, weighted by their posterior probabilities."""
        xp = array_namespace(mixture.means)
        return self.centre + self.scale * xp.sum(mixture.weights * link(mixture.means, self.bend), axis=1)

    def quantiles(self, mixture: Mixture, levels: Floats) -> Any:
        found = student.mixture_quantiles(mixture.weights, mixture.means, mixture.scales, self.tails, levels)
        return self.centre + self.scale * link(found, self.bend)


def link(values: Any, bend: Any) -> Any:
    """Apply a monotone hyperbola whose slope is 1 at 0, and tends to `1 - bend` far below and `1 + bend` far above."""
    return values + bend * (array_namespace(values).sqrt(_KNEE**2 + values * values) - _KNEE)


def inverse_link(values: Floats, bend: Any) -> Floats:
    """Invert `link`."""
    shifted = values + bend * _KNEE
    return (shifted - bend * np.sqrt(shifted**2 + (1 - bend**2) * _KNEE**2)) / (1 - bend**2)


def variance_terms(forms: Forms, explained: float, dof: float) -> tuple[Any, Any, Any, Any]:
    """Return the parts of the error's variance under each hypothesis. `explained` is the variance of the estimate.

    They are a constant; the sources' disagreement; the estimate's squared distance from the centre; and the variance
    of what the sources that are left out would have added.
    """
    xp = array_namespace(forms.distance)
    mean, norm = forms.cross[..., 0], forms.norm[..., 0]
    level = mean * mean / (norm + 1e-12)
    spread = (1 + xp.abs(forms.distance - level)) / xp.where(forms.columns > 1, forms.columns, 1.0)
    lost = xp.abs(explained - norm) * (1 + (forms.distance - forms.columns) / (dof + forms.columns))
    return xp.ones_like(level), spread, level, lost
