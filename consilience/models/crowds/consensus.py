"""Run Dawid-Skene EM over all the sources of a fusion, to learn from rows without labels.

A voter is a source whose values name classes. Voters are the raters of the EM, and the other sources add their own log
likelihoods to each E-step.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from consilience.core.numerics import Booleans, Floats
from consilience.models.constants import AMPLE_ROWS, USUAL_FAULT_RATE
from consilience.models.crowds.agreement import Agreement, Study, agree
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.constants import LIKENESS, UNSEEN_SHARING
from consilience.models.crowds.shared_error import effective_share
from consilience.models.crowds.source import Crowd
from consilience.models.data.training import Training
from consilience.models.learning.fitting import known_counts
from consilience.models.sources.base import Source
from consilience.models.sources.tables import TablePrior, frequencies
from consilience.models.trust.messages import LEAST_MESSAGE
from consilience.models.trust.reports import Report


@dataclass(frozen=True, kw_only=True, eq=False)
class Consensus(Agreement):
    """The result of EM over a fusion's sources.

    The raters of its `study` are the sources at the positions `voters`. `fault_rate` has each classifier's estimate.
    """

    voters: list[int]
    fault_rate: Floats


def consensus(
    sources: Sequence[Source],
    reports: Sequence[Report],
    priors: Mapping[int, TablePrior],
    training: Training,
    nu: Floats,
) -> Consensus:
    """Estimate the rows' classes and the sources' error rates jointly. `nu` has each source's tempering exponent."""
    known = known_counts(sources, training)
    voters = [at for at, prior in priors.items() if is_voter(prior) and prior.pseudo_count is None]
    crowds = [source for source in sources if isinstance(source, Crowd) and source.answers_.any()]
    study = Study(
        answers=answers_of({at: reports[at] for at in voters}, priors, len(training.labels), len(training.classes)),
        labels=training.labels,
        weights=training.weights,
        known={rater: by_answer(known[at], priors[at]) for rater, at in enumerate(voters) if at in known},
        single_rules=True,
        # A crowd has estimated the prevalence with the other sources. Its tempered reports would bias a new estimate.
        prevalence=crowds[0].prevalence_ if crowds else None,
    )
    others = OtherSources(sources, reports, priors, training, nu, without=voters)
    found = agree(study, others if len(voters) < len(reports) else None, others.start(len(training.labels)), nu[voters])
    return Consensus(**vars(found), voters=voters, fault_rate=others.fault_rate)


def voters_priors(
    agreed: Consensus, priors: Mapping[int, TablePrior], counts: Mapping[int, Floats]
) -> dict[int, TablePrior]:
    """Return the `priors`, with pseudo-counts that shrink each voter's `counts` as the raters' shared prior does."""
    study = agreed.study
    learned = dict(priors)
    tables = study.panel(agreed.hedged * study.counted[:, None]).tables()
    # The contamination rate also softens a column's votes, so the correlation is used without its inflation.
    nu = float(effective_share(np.array(len(agreed.voters)), agreed.correlation / UNSEEN_SHARING))
    for rater, at in enumerate(agreed.voters):
        prior = priors[at]
        borrowed = None if prior.graded_levels else _pseudo_counts(counts[at], tables[rater], prior, study.rules[rater])
        learned[at] = replace(prior, borrowed=borrowed, nu=nu)
    return learned


class OtherSources:
    """The sources that are not raters, as one participant in EM.

    Each call takes the weighted (rows, classes) posterior, updates these sources' tables and fault rates (the M-step),
    and returns the sum of their tempered log likelihoods (their part of the E-step).
    """

    def __init__(
        self,
        sources: Sequence[Source],
        reports: Sequence[Report],
        priors: Mapping[int, TablePrior],
        training: Training,
        nu: Floats,
        without: Collection[int] = (),
    ) -> None:
        self._reports = {at: report for at, report in enumerate(reports) if at not in without}
        self._priors = priors
        self._shares = training.class_shares
        self._nu = nu
        self._known = known_counts(sources, training)
        self._present = {at: report.present for at, report in self._reports.items()}
        self._ratios = {
            at: (report.values / (report.values @ self._shares)[:, None])[self._present[at]]
            for at, report in self._reports.items()
            if at not in priors
        }
        # A crowd's fault rate is not learned, since its raters' confusion matrices already describe its errors.
        self._is_crowd = np.array([isinstance(source, Crowd) for source in sources])
        self.fault_rate = np.where(self._is_crowd, USUAL_FAULT_RATE, 0.2)

    def start(self, rows: int) -> Floats:
        """Return the (rows, classes) sum of the raw votes and scores, to initialise EM. Each source has one vote."""
        votes = np.zeros((rows, len(self._shares)))
        for at, present in self._present.items():
            if self._nu[at] > 0:
                votes[present] += self._meaning(at) if at in self._priors else self._ratios[at] * self._shares
        return votes

    def __call__(self, weighted: Floats) -> Floats:
        logits = np.zeros_like(weighted)
        prior_rows = AMPLE_ROWS
        for at, present in self._present.items():
            if at in self._priors:
                prior, report = self._priors[at], self._reports[at]
                counts = expected_counts(report, weighted, len(prior.votes)) + self._known.get(at, 0)
                message = frequencies(counts, prior.pseudo_counts(counts)).T[report.values[present]] + LEAST_MESSAGE
                if prior.silent:
                    message[report.values[present] == len(prior.votes) - 1] = 1
            else:
                rate = self.fault_rate[at]
                message = (1 - rate) * self._ratios[at] + rate
                faults = (weighted[present] * rate / message).sum() + prior_rows * USUAL_FAULT_RATE
                self.fault_rate[at] = rate if self._is_crowd[at] else faults / (weighted[present].sum() + prior_rows)
            logits[present] += self._nu[at] * np.log(message)
        return logits

    def _meaning(self, at: int) -> Floats:
        """Return the (present rows, classes) class distribution that each reported state suggests before EM."""
        counts = (self._priors[at].votes == np.arange(len(self._shares))[:, None]) + self._known.get(at, 0.0)
        return (counts / np.maximum(counts.sum(axis=0), 1)).T[self._reports[at].values[self._present[at]]]


def is_voter(prior: TablePrior) -> bool:
    """Tell whether at least half of a source's values name classes. The rest are abstentions."""
    named = int(np.count_nonzero(prior.votes >= 0))
    return not prior.ordered and named > 0 and 2 * named >= len(prior.votes) - prior.silent


def answers_of(reports: Mapping[int, Report], priors: Mapping[int, TablePrior], rows: int, classes: int) -> Answers:
    """List the votes of some voters, who are numbered in order."""
    parts = [np.empty((3, 0), dtype=np.intp)]
    for rater, (at, report) in enumerate(reports.items()):
        present = np.flatnonzero(report.present)
        votes = priors[at].votes[report.values[present]]
        parts.append(np.array([present, np.full(len(present), rater), votes])[:, votes >= 0])
    item, raters, answer = np.hstack(parts)
    return Answers(item=item, rater=raters, answer=answer, items=rows, raters=len(reports), classes=classes)


def by_answer(counts: Floats, prior: TablePrior) -> Floats:
    """Turn (classes, states) counts into (classes, answers) counts, by the class that each state names."""
    return counts @ (prior.votes[:, None] == np.arange(len(counts)))


def expected_counts(report: Report, beliefs: Floats, states: int) -> Floats:
    """Return the expected (classes, states) counts of a report under the (rows, classes) posterior `beliefs`."""
    rows = np.flatnonzero(report.present)
    return (csr_array((np.ones(len(rows)), (report.values[rows], rows)), shape=(states, len(beliefs))) @ beliefs).T


def _pseudo_counts(counts: Floats, answers: Floats, prior: TablePrior, is_rule: Booleans) -> Floats:
    """Return the smallest pseudo-counts that turn a voter's `counts` into the confusion matrix `answers`."""
    named = prior.votes >= 0
    rows = counts.sum(axis=1, keepdims=True)
    voted = counts[:, named].sum(axis=1, keepdims=True)
    usual = LIKENESS * (rows.sum() + 1) / (voted.sum() + 1)
    table = np.empty_like(counts)
    table[:, named] = answers[:, prior.votes[named]] * (1 if is_rule else (voted + LIKENESS) / (rows + usual))
    if not named.all():
        abstentions = counts[:, ~named] + 1
        rest = np.maximum(1 - table[:, named].sum(axis=1, keepdims=True), 1 / (rows + usual))
        table[:, ~named] = rest * abstentions / abstentions.sum(axis=1, keepdims=True)
    table /= table.sum(axis=1, keepdims=True)
    total = np.maximum((counts / table).max(axis=1, keepdims=True), rows + usual)
    return np.maximum(total * table - counts, 0)
