"""The covariance term, for correlated numeric sources whose differences carry the class.

Given the class k, the readings are jointly Student-t, with a mean for each class and one scatter matrix. A hypothesis h
says either that all sources work, or that one is unrelated to the rest and follows its own marginal distribution g:

    p(h | x) ~ p(h) (g(x_h) sum_k shares_k t(x without h | k)) ** fault_sharpness
    p(k | x, h) ~ shares_k t(x without h | k) ** sharpness
    message = log(sum_h p(h | x) p(k | x, h) / shares) - replaced * sqrt(retained) * counted_evidence

`counted_evidence` is the log evidence that these sources have already contributed, which is subtracted to avoid
counting it twice. `retained` is the fraction of the class separation that the working sources keep. The term's exponent
falls where the row is far from every class under every hypothesis, as it is when several sources are wrong.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax
from consilience.core.numerics import MISSING, Floats
from consilience.core.records import stored
from consilience.inference import student
from consilience.inference.student import FARTHEST, RULED_OUT, constant, dot
from consilience.models.terms.covariance_learning import learn
from consilience.models.trust.messages import log_sum_exp
from consilience.models.trust.parameters import HeldOut, TermInputs
from consilience.models.trust.reports import Reports

# The floors on the term's likelihood ratios, and on each log message that it subtracts.
_LEAST_PROBABILITY, _LEAST_LOG = 1e-6, -20.0


class Evidence(NamedTuple):
    """The untempered evidence of the readings under each hypothesis. The first two axes are (rows, hypotheses).

    `by_class` has the log density of the working sources' readings, and `marginal` that of all readings, or
    `RULED_OUT`. `surprise` is the squared Mahalanobis distance to the nearest class, divided by the number of columns.
    """

    by_class: Any
    marginal: Any
    retained: Any
    surprise: Any


@stored(
    "CovarianceTerm",
    **dict.fromkeys(("numeric", "widths", "own_log_determinants"), "numeric"),
    **dict.fromkeys(("centre", "scale"), "columns"),
    shares="classes",
    own="columns columns",
    **dict.fromkeys(("folds", "means", "whitening"), "models"),
)
@dataclass(frozen=True, kw_only=True)
class CovarianceTerm:
    """The term's parameters. The readings are standardised by `centre` and `scale`.

    Attributes
    ----------
    sources, numeric, widths
        The number of all sources; the positions of those that the term reads, and their numbers of columns.
    own, own_log_determinants
        A block-diagonal matrix that whitens each source separately, and the log determinant of each one's scatter.
    folds, means, whitening
        The fold that each model never saw, the classes' means, and a matrix W whose W' W is the precision. The last
        model saw all rows. Each is an array of its own, so that an exported graph holds only that one.
    dof, log_odds
        The readings' degrees of freedom, and the prior log odds that any one source is unrelated.
    reach
        The `surprise` beyond which the term's exponent falls below 1.
    """

    name: ClassVar[str] = "covariance"
    sources: int
    numeric: tuple[int, ...]
    widths: tuple[int, ...]
    shares: Any
    centre: Any
    scale: Any
    own: Any = None
    own_log_determinants: Any = None
    folds: Any = None
    means: tuple[Any, ...] = ()
    whitening: tuple[Any, ...] = ()
    dof: float
    log_odds: float
    fault_sharpness: float = 1.0
    sharpness: float = 1.0
    replaced: float = 1.0
    reach: float = 1.0

    @classmethod
    def fit(cls, held_out: HeldOut) -> Self | None:
        return learn(cls, held_out)

    @property
    def width(self) -> int:
        return sum(self.widths) * (4 + 2 * len(self.shares))

    def suits(self, sizes: Sequence[int]) -> bool:
        in_range = self.sources == len(sizes) and set(self.numeric) <= set(range(len(sizes)))
        size = sum(self.widths)
        shapes = {(means.shape, whitening.shape) for means, whitening in zip(self.means, self.whitening, strict=True)}
        return in_range and size == len(self.centre) and shapes == {((size, len(self.shares)), (size, size))}

    def message(self, inputs: TermInputs) -> tuple[Any, Any]:
        """Return the log message and its exponent. Both are 0 if the raw readings are not given."""
        xp = array_namespace(inputs.tempered)
        if not inputs.reports.numbers:
            return xp.zeros_like(inputs.tempered[0, ...]), xp.zeros_like(inputs.presence[0, :])
        evidence, is_compared = self.evidence(inputs.reports.numbers, inputs.presence > 0, inputs.reports.folds)
        message, exponent = self.tempered(evidence, xp.astype(self.said(inputs), xp.float64))
        # If the user has down-weighted one of its sources, the term is down-weighted equally.
        presence = xp.stack([inputs.presence[at, :] for at in self.numeric])
        least = xp.min(xp.where(presence > 0, presence, 1.0), axis=0)
        return xp.astype(message, least.dtype), xp.astype(exponent * is_compared, least.dtype) * least

    def faults(self, numbers: Mapping[int, Any], included: Any, folds: Any) -> Any:
        """Return the (rows, sources) probability that each source is unrelated to the others."""
        xp = array_namespace(included)
        evidence, is_compared = self.evidence(numbers, included, folds)
        chances = self.chances(evidence)
        faults = chances[:, 1:] * (self.exponent(evidence, chances) * is_compared)[:, None]
        return xp.astype(dot(faults, constant(included, np.eye(self.sources)[list(self.numeric)])), self.shares.dtype)

    def misfit(self, reports: Reports) -> Floats:
        """Return the (rows, sources) misfit: 0 for a good fit, and 1 for an unrelated source or an outlying row."""
        evidence, is_compared = self.evidence(reports.numbers, reports.present, reports.folds)
        chances = self.chances(evidence)
        exponent = self.exponent(evidence, chances)[:, None]
        misfit = np.zeros(reports.present.T.shape)
        misfit[:, self.numeric] = (1 - exponent * (1 - chances[:, 1:])) * is_compared[:, None]
        return misfit * reports.present.T

    def said(self, inputs: TermInputs) -> Any:
        """Return the (rows, classes) log evidence that the term's sources and the earlier terms have contributed."""
        xp = array_namespace(inputs.tempered)
        parts = [inputs.tempered[at, ...] for at in self.numeric]
        parts.append(inputs.earlier + xp.zeros_like(parts[0]))
        return sum(xp.where(part > _LEAST_LOG, part, _LEAST_LOG) for part in parts)

    def chances(self, evidence: Evidence) -> Any:
        """Return the (rows, hypotheses) posterior. The first hypothesis is that all sources work."""
        prior = constant(evidence.marginal, np.array([0.0, *[self.log_odds] * len(self.numeric)]))
        return array_namespace(prior).exp(log_softmax(self.fault_sharpness * evidence.marginal + prior))

    def exponent(self, evidence: Evidence, chances: Any) -> Any:
        """Return each row's exponent, which falls in inverse proportion to its `surprise` beyond `reach`."""
        xp = array_namespace(chances)
        excess = xp.sum(chances * evidence.surprise, axis=1) / self.reach
        return 1 / xp.where(excess > 1, excess, 1.0)

    def tempered(self, evidence: Evidence, counted_evidence: Any) -> tuple[Any, Any]:
        """Return the log message and its exponent. They are valid in rows with at least two of the term's sources."""
        xp = array_namespace(counted_evidence)
        chances, shares = self.chances(evidence), xp.astype(self.shares, xp.float64)
        posteriors = xp.exp(log_softmax(self.sharpness * evidence.by_class + xp.log(shares)))
        posterior = xp.sum(chances[..., None] * posteriors, axis=1)
        retained = xp.sqrt(xp.sum(chances * evidence.retained, axis=1, keepdims=True))
        message = xp.log(posterior / shares + _LEAST_PROBABILITY) - self.replaced * retained * counted_evidence
        return message, self.exponent(evidence, chances)

    def standardised(self, numbers: Mapping[int, Any], included: Any) -> tuple[Any, Any]:
        """Return the standardised (rows, columns) readings, and mark the (rows, numeric) sources that are complete."""
        xp = array_namespace(included)
        parts = [
            numbers[at] if at in numbers else np.full((included.shape[1], width), np.nan)
            for at, width in zip(self.numeric, self.widths, strict=True)
        ]
        centre, scale = (xp.astype(part, xp.float64) for part in (self.centre, self.scale))
        readings = (xp.astype(xp.concat(parts, axis=1), xp.float64) - centre) / scale
        usable = xp.abs(readings) < FARTHEST
        missing = dot(xp.astype(~usable, xp.float64), constant(included, student.membership(self.widths)))
        return xp.where(usable, readings, 0.0), (missing == 0) & xp.stack(
            [included[at, :] for at in self.numeric], axis=1
        )

    def evidence(self, numbers: Mapping[int, Any], included: Any, folds: Any) -> tuple[Evidence, Any]:
        """Return the evidence, and 1 for each row with at least two complete sources.

        A training row is scored by the model that left its fold out.
        """
        xp = array_namespace(included)
        readings, complete = self.standardised(numbers, included)
        is_compared = xp.astype(xp.sum(xp.astype(complete, xp.int64), axis=1) > 1, xp.float64)
        if not isinstance(readings, np.ndarray) or not len(readings):
            return self._evidence(-1, readings, complete), is_compared
        models = np.full(len(readings), len(self.folds) - 1)
        for model, fold in enumerate(self.folds if folds is not None else ()):
            models[(folds == fold) & (fold != MISSING)] = model
        groups = [np.flatnonzero(models == model) for model in np.unique(models)]
        parts = [self._evidence(int(models[rows[0]]), readings[rows], complete[rows]) for rows in groups]
        order = np.argsort(np.concatenate(groups))
        return Evidence(*(np.concatenate(part)[order] for part in zip(*parts, strict=True))), is_compared

    def _evidence(self, model: int, readings: Any, complete: Any) -> Evidence:
        xp = array_namespace(readings)
        given = self.whitening[model], self.means[model], self.shares, self.own, self.own_log_determinants
        whitening, means, shares, own, own_log_determinants = (xp.astype(part, xp.float64) for part in given)
        members, size = constant(readings, student.membership(self.widths)), sum(self.widths)
        present = dot(xp.astype(complete, xp.float64), members.mT) > 0
        forms = student.forms(whitening.mT @ whitening, readings, present, means, self.widths)
        distances = xp.abs(forms.distance[..., None] - 2 * forms.cross + forms.norm)
        by_class = student.log_density(
            distances, forms.log_determinant[..., None], forms.columns[..., None], self.dof, size
        )
        marginal = log_sum_exp(by_class + xp.log(shares), axis=2)

        own_distances = dot(dot(readings, own.mT) ** 2, members)
        widths = constant(readings, np.array([self.widths], float))
        unrelated = xp.where(
            complete, student.log_unrelated(own_distances, own_log_determinants, widths, self.dof, size), RULED_OUT
        )
        separation = xp.sum(dot(whitening, means) ** 2 * shares) + 1e-12
        return Evidence(
            by_class=by_class,
            marginal=marginal + xp.concat([xp.zeros_like(unrelated[:, :1]), unrelated], axis=1),
            retained=xp.abs(xp.sum(forms.norm * shares, axis=2)) / separation,
            surprise=xp.min(distances, axis=2) / xp.where(forms.columns > 0, forms.columns, 1.0),
        )
