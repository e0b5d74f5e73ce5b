"""The covariance term: numeric sources that move together, so that the class shows in their difference.

Given the class k, their readings are jointly Student-t, with a mean for each class and one scatter. The hypothesis h is
that all are sound, or that one is unrelated and follows its own distribution g:

    p(h | x) ~ p(h) (g(x_h) sum_k shares_k t(x without h | k)) ** fault_sharpness
    p(k | x, h) ~ shares_k t(x without h | k) ** sharpness
    message = log(sum_h p(h | x) p(k | x, h) / shares) - replaced * sqrt(retained) * what they have said already

`retained` is the share of the classes' separation that the sound readings keep. The exponent fades where the row is far
from every class under every hypothesis, as it is when several sources are wrong.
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
from consilience.models.trust.parameters import HeldOut, TermInputs
from consilience.models.trust.reports import Reports

# The term gives no class less than this probability, and takes back no log message below this.
_LEAST_PROBABILITY, _LEAST_LOG = 1e-6, -20.0


class Evidence(NamedTuple):
    """What the readings say under each hypothesis, before any tempering. The first two axes are (rows, hypotheses).

    `by_class` has the log density of the sound readings, and `marginal` that of all readings, or `RULED_OUT`.
    `surprise` is the squared distance to the nearest class, for each column.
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
    """The readings are standardised by `centre` and `scale`.

    Attributes
    ----------
    sources, numeric, widths
        The number of all sources; the positions of those that the term reads, and their numbers of columns.
    own, own_log_determinants
        The whitening matrix of each source by itself, on the diagonal, and the log determinant of its scatter.
    folds, means, whitening
        The fold that each model never saw, the classes' means, and a matrix W whose W' W is the precision. The last
        model saw all rows. Each is an array of its own, so that an exported graph holds only that one.
    dof, log_odds
        The readings' degrees of freedom, and the prior log odds that any one source is unrelated.
    reach
        The surprise beyond which the term fades.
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
        """Without the readings, as in torch, the term is silent."""
        xp = array_namespace(inputs.tempered)
        if not inputs.reports.numbers:
            return xp.zeros_like(inputs.tempered[0, ...]), xp.zeros_like(inputs.presence[0, :])
        evidence, company = self.evidence(inputs.reports.numbers, inputs.presence > 0, inputs.reports.folds)
        message, exponent = self.tempered(evidence, xp.astype(self.said(inputs), xp.float64))
        # A source that the user has turned down takes the term down with it.
        presence = xp.stack([inputs.presence[at, :] for at in self.numeric])
        least = xp.min(xp.where(presence > 0, presence, 1.0), axis=0)
        return xp.astype(message, least.dtype), xp.astype(exponent * company, least.dtype) * least

    def faults(self, numbers: Mapping[int, Any], heard: Any, folds: Any) -> Any:
        """Return the (rows, sources) probability that each source is unrelated to the others."""
        xp = array_namespace(heard)
        evidence, company = self.evidence(numbers, heard, folds)
        chances = self.chances(evidence)
        faults = chances[:, 1:] * (self.exponent(evidence, chances) * company)[:, None]
        return xp.astype(dot(faults, constant(heard, np.eye(self.sources)[list(self.numeric)])), self.shares.dtype)

    def misfit(self, reports: Reports) -> Floats:
        """Return the (rows, sources) weight, from 0 to 1, that each source is unrelated or its row out of reach."""
        evidence, is_compared = self.evidence(reports.numbers, reports.present, reports.folds)
        chances = self.chances(evidence)
        exponent = self.exponent(evidence, chances)[:, None]
        misfit = np.zeros(reports.present.T.shape)
        misfit[:, self.numeric] = (1 - exponent * (1 - chances[:, 1:])) * is_compared[:, None]
        return misfit * reports.present.T

    def said(self, inputs: TermInputs) -> Any:
        """Return the (rows, classes) log evidence that the term's sources have given already."""
        xp = array_namespace(inputs.tempered)
        parts = [inputs.tempered[at, ...] for at in self.numeric]
        parts.append(inputs.earlier + xp.zeros_like(parts[0]))
        return sum(xp.where(part > _LEAST_LOG, part, _LEAST_LOG) for part in parts)

    def chances(self, evidence: Evidence) -> Any:
        """Return the (rows, hypotheses) posterior."""
        prior = constant(evidence.marginal, np.array([0.0, *[self.log_odds] * len(self.numeric)]))
        return array_namespace(prior).exp(log_softmax(self.fault_sharpness * evidence.marginal + prior))

    def exponent(self, evidence: Evidence, chances: Any) -> Any:
        xp = array_namespace(chances)
        excess = xp.sum(chances * evidence.surprise, axis=1) / self.reach
        return 1 / xp.where(excess > 1, excess, 1.0)

    def tempered(self, evidence: Evidence, said: Any) -> tuple[Any, Any]:
        """Return the log message and its exponent, for rows in which the sources have company."""
        xp = array_namespace(said)
        chances, shares = self.chances(evidence), xp.astype(self.shares, xp.float64)
        posteriors = xp.exp(log_softmax(self.sharpness * evidence.by_class + xp.log(shares)))
        posterior = xp.sum(chances[..., None] * posteriors, axis=1)
        retained = xp.sqrt(xp.sum(chances * evidence.retained, axis=1, keepdims=True))
        message = xp.log(posterior / shares + _LEAST_PROBABILITY) - self.replaced * retained * said
        return message, self.exponent(evidence, chances)

    def standardised(self, numbers: Mapping[int, Any], heard: Any) -> tuple[Any, Any]:
        """Return the (rows, columns) readings and the (rows, numeric) sources that are `heard` and have no gap."""
        xp = array_namespace(heard)
        parts = [
            numbers[at] if at in numbers else np.full((heard.shape[1], width), np.nan)
            for at, width in zip(self.numeric, self.widths, strict=True)
        ]
        centre, scale = (xp.astype(part, xp.float64) for part in (self.centre, self.scale))
        readings = (xp.astype(xp.concat(parts, axis=1), xp.float64) - centre) / scale
        usable = xp.abs(readings) < FARTHEST
        gaps = dot(xp.astype(~usable, xp.float64), constant(heard, student.membership(self.widths)))
        return xp.where(usable, readings, 0.0), (gaps == 0) & xp.stack([heard[at, :] for at in self.numeric], axis=1)

    def evidence(self, numbers: Mapping[int, Any], heard: Any, folds: Any) -> tuple[Evidence, Any]:
        """Also return 1 for each row with at least two sources. A training row meets the model that never saw it."""
        xp = array_namespace(heard)
        readings, whole = self.standardised(numbers, heard)
        company = xp.astype(xp.sum(xp.astype(whole, xp.int64), axis=1) > 1, xp.float64)
        if not isinstance(readings, np.ndarray) or not len(readings):
            return self._evidence(-1, readings, whole), company
        models = np.full(len(readings), len(self.folds) - 1)
        for model, fold in enumerate(self.folds if folds is not None else ()):
            models[(folds == fold) & (fold != MISSING)] = model
        groups = [np.flatnonzero(models == model) for model in np.unique(models)]
        parts = [self._evidence(int(models[rows[0]]), readings[rows], whole[rows]) for rows in groups]
        order = np.argsort(np.concatenate(groups))
        return Evidence(*(np.concatenate(part)[order] for part in zip(*parts, strict=True))), company

    def _evidence(self, model: int, readings: Any, whole: Any) -> Evidence:
        xp = array_namespace(readings)
        given = self.whitening[model], self.means[model], self.shares, self.own, self.own_log_determinants
        whitening, means, shares, own, own_log_determinants = (xp.astype(part, xp.float64) for part in given)
        members, size = constant(readings, student.membership(self.widths)), sum(self.widths)
        present = dot(xp.astype(whole, xp.float64), members.mT) > 0
        forms = student.forms(whitening.mT @ whitening, readings, present, means, self.widths)
        distances = xp.abs(forms.distance[..., None] - 2 * forms.cross + forms.norm)
        by_class = student.log_density(
            distances, forms.log_determinant[..., None], forms.columns[..., None], self.dof, size
        )
        joint = by_class + xp.log(shares)
        marginal = xp.max(joint, axis=2) - xp.max(log_softmax(joint), axis=2)

        alone = dot(dot(readings, own.mT) ** 2, members)
        widths = constant(readings, np.array([self.widths], float))
        unrelated = xp.where(
            whole, student.log_unrelated(alone, own_log_determinants, widths, self.dof, size), RULED_OUT
        )
        separation = xp.sum(dot(whitening, means) ** 2 * shares) + 1e-12
        return Evidence(
            by_class=by_class,
            marginal=marginal + xp.concat([xp.zeros_like(unrelated[:, :1]), unrelated], axis=1),
            retained=xp.abs(xp.sum(forms.norm * shares, axis=2)) / separation,
            surprise=xp.min(distances, axis=2) / xp.where(forms.columns > 0, forms.columns, 1.0),
        )
