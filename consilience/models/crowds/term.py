"""The opinion pool as a term. Its message turns the posterior of the rest of the network into the pool's answer.

`pool.py` has the formulas. This module works out their inputs from the sources' reports.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Final, Self

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax, safe_log
from consilience.core.records import stored
from consilience.models.crowds.constants import UNSEEN_SHARING
from consilience.models.crowds.correction import table_share
from consilience.models.crowds.pool import Correction, Opinions, Pool, vote_shares
from consilience.models.trust.messages import Messages
from consilience.models.trust.parameters import HeldOut, TermInputs
from consilience.models.trust.reports import Report

#: The network's mixture weight grows with the number of randomly sampled labels. With this many, the pool is dropped.
AMPLE_LABELS: Final = 1000

# The columns of `Voices.roles`.
HAS_VOTE, IS_RATER, IS_RULE = range(3)


@stored(
    prior="classes",
    shares="sources classes",
    roles="sources 3",
    **dict.fromkeys(("meanings", "logs", "nu", "fault_rate"), "sources"),
)
@dataclass(frozen=True, kw_only=True, eq=False)
class Voices:
    """The model of each source that was learned from agreement alone, without any label.

    Attributes
    ----------
    meanings, logs
        For each source of states, two (states, classes) tables: the vote that each state casts, and its
        log-likelihoods. Both are None for a classifier.
    shares
        The class prior that turns each classifier's likelihoods back into its probabilities.
    roles : (sources, 3) array
        Whether each source has a vote in the pool, whether it is a rater, and whether it is a labelling rule.
    nu, fault_rate
        Each source's exponent, and each classifier's probability of an unrelated report.
    correlation : float
        The correlation of the raters' errors.
    spare : float
        The pseudo-count that smooths the vote shares. Scores need none.
    """

    prior: Any
    meanings: tuple[Any, ...]
    logs: tuple[Any, ...]
    shares: Any
    roles: Any
    nu: Any
    fault_rate: Any
    correlation: float
    spare: float

    def ballots(self, reports: Sequence[Report], presence: Any) -> Iterator[Any]:
        """Yield each source's (rows, classes) vote or probabilities, times its presence."""
        xp = array_namespace(presence)
        for at, report in enumerate(reports):
            values = xp.where(report.present[:, None], report.likelihoods(self.meanings[at]), 0.0)
            if self.meanings[at] is None:
                values = vote_shares(values * self.shares[at, :], 0.0)
            yield values * presence[at, :, None]

    def votes(self, reports: Sequence[Report], presence: Any) -> Any:
        """Return the (rows, classes) vote shares."""
        votes = sum(ballot * self.roles[at, HAS_VOTE] for at, ballot in enumerate(self.ballots(reports, presence)))
        return vote_shares(votes, self.spare)

    def agreed(self, reports: Sequence[Report], presence: Any, tempered: Any = None) -> Any:
        """Return the (rows, classes) Dawid-Skene posterior, tempered for the correlation of the raters' errors.

        If the network too was learned without labels, its `tempered` messages can stand in for the `logs`.
        """
        xp = array_namespace(presence)
        of_raters = of_others = answers = 0.0
        for at, (report, ballot) in enumerate(zip(reports, self.ballots(reports, presence), strict=True)):
            logs = self._logs(at, report, ballot) * presence[at, :, None] if tempered is None else tempered[at, ...]
            of_raters = of_raters + logs * self.roles[at, IS_RATER]
            of_others = of_others + logs * (1 - self.roles[at, IS_RATER])
            answers = answers + xp.sum(ballot, axis=1, keepdims=True) * self.roles[at, IS_RATER]
        shared = self.correlation * xp.where(answers > 1, answers - 1, 0.0)
        if tempered is not None:
            # The network's exponents allow for part of the correlation already.
            of_raters = of_raters * (1 + shared / UNSEEN_SHARING)
        return xp.exp(log_softmax((xp.log(self.prior) + of_raters) / (1 + shared) + of_others))

    def _logs(self, at: int, report: Report, ballot: Any) -> Any:
        if self.logs[at] is not None:
            return self.nu[at] * report.likelihoods(self.logs[at])
        return self.nu[at] * safe_log((1 - self.fault_rate[at]) * ballot / self.shares[at, :] + self.fault_rate[at])

    def parts(self, reports: Sequence[Report], presence: Any, correction: Correction) -> Any:
        """Return the (rows, classes) sum of the sources' contributions to the logits of a `correction`."""
        classes = self.shares.shape[1]
        total = 0.0
        for at, ballot in enumerate(self.ballots(reports, presence)):
            total = total + correction.by_source[at] * ballot
            if correction.by_cell.shape[0]:
                total = total + ballot @ correction.by_cell[at * classes : (at + 1) * classes, :]
        return total


@stored(folds="held_out", by_fold="held_out")
@dataclass(frozen=True, kw_only=True, eq=False)
class PoolTerm:
    """The opinion pool. For each of the training `folds`, `by_fold` has the correction that was fitted without it.

    The Dawid-Skene posterior comes from the network's own messages if it is naive Bayes and has seen no label.
    """

    name: ClassVar[str] = "pool"
    voices: Voices
    pool: Pool
    folds: Any
    by_fold: tuple[Correction, ...] = ()
    is_naive: bool = True

    @property
    def uses_messages(self) -> bool:
        return self.is_naive and self.pool.correction is None

    @property
    def width(self) -> int:
        return 12 * self.voices.shares.shape[1]

    def suits(self, sizes: Sequence[int]) -> bool:
        voices = self.voices
        sources, classes = voices.shares.shape
        tables = zip((*voices.meanings, *voices.logs), (*sizes, *sizes), strict=True)
        corrections = [*self.by_fold, *filter(None, [self.pool.correction])]
        return all(
            size == classes if table is None else table.shape == (size, classes) for table, size in tables
        ) and all(len(one.by_source) == sources and len(one.by_cell) in (0, sources * classes) for one in corrections)

    def message(self, inputs: TermInputs) -> tuple[Any, Any]:
        xp = array_namespace(inputs.tempered)
        log_fused = log_softmax(xp.log(inputs.class_shares) + xp.sum(inputs.tempered, axis=0) + inputs.earlier)
        answer, exponent = self.revised(xp.exp(log_fused), inputs)
        return safe_log(answer) - log_fused, exponent

    def revised(self, fused: Any, inputs: TermInputs) -> tuple[Any, Any]:
        """Return the (rows, classes) answer that replaces an engine's `fused` one, and the (rows,) exponent."""
        reports, presence = inputs.reports.by_source, inputs.presence
        xp = array_namespace(presence)
        shares = self.voices.votes(reports, presence)
        sources_present = xp.sum(presence, axis=0)
        agreed = self.voices.agreed(reports, presence, inputs.tempered if self.uses_messages else None)
        # How often rules fire in each class says nothing about the rows in which none fires.
        any_present = xp.clip(sources_present, 0.0, 1.0)[:, None]
        opinions = self.pool.opinions(any_present * agreed + (1 - any_present) * shares, shares)
        answer = opinions.pooled
        if self.pool.correction is not None:
            answer = self.pool.answer(opinions, self._corrected(opinions, inputs), fused)
        # A single source needs no pool, unless the others are rules that saw the row and abstained.
        has_rules = xp.max(self.voices.roles[:, IS_RULE])
        return answer, xp.clip(sources_present - 1 + 2 * has_rules, 0.0, 1.0)

    def _corrected(self, opinions: Opinions, inputs: TermInputs) -> Any:
        """Apply the correction. A training row gets the one that was fitted without its fold."""
        reports = inputs.reports

        def under(correction: Any) -> Any:
            return correction.probabilities(opinions, self.voices.parts(reports.by_source, inputs.presence, correction))

        corrected = under(self.pool.correction)
        if reports.folds is not None:
            xp = array_namespace(corrected)
            for fold, correction in zip(self.folds, self.by_fold, strict=True):
                corrected = xp.where((reports.folds == fold)[:, None], under(correction), corrected)
        return corrected

    @classmethod
    def fit(cls, held_out: HeldOut) -> Self | None:
        """Take the term that `with_unlabelled_rows` prepared, and choose the network's mixture weight beside it."""
        term, parameters, reports = held_out.pool, held_out.parameters, held_out.reports
        settings = held_out.settings
        if term is None or parameters.terms or not (settings.calibrate and np.isnan(settings.nu).all()):
            return None
        term = replace(term, is_naive=parameters.dependent is None)
        if term.pool.correction is None:
            is_plain = term.pool.weight == term.pool.sharpness == 1 and not term.voices.roles[:, IS_RULE].any()
            return None if is_plain else term
        least = reports.weights.sum() / AMPLE_LABELS if term.pool.propensity is None else 0
        if least >= 1:
            return None
        without_tables = replace(term, pool=replace(term.pool, unrefuted=0.0))
        by_tables, corrected = (
            np.exp(Messages(replace(parameters, terms=terms), reports).log_posterior(reports.present))
            for terms in ((), (without_tables,))
        )
        share = max(table_share(by_tables, corrected, reports.labels, reports.weights), least)
        unrefuted = term.pool.unrefuted * (1 - least)
        return replace(term, pool=replace(term.pool, table_share=float(share), unrefuted=float(unrefuted)))
