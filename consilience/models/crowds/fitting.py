"""Fit the sources that learn from the others' agreement: crowds, and classifiers that have no labels to train on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from consilience.core.numerics import MISSING
from consilience.models.crowds.consensus import OtherSources, answers_of, consensus, is_voter
from consilience.models.crowds.source import Crowd
from consilience.models.data.training import Training
from consilience.models.learning.fitting import known_counts, table_priors
from consilience.models.sources.base import Source
from consilience.models.sources.problem import Problem
from consilience.models.sources.tables import TablePrior
from consilience.models.trust.reports import Report, report_of

UNIDENTIFIED = (
    "The raters' error rates cannot be identified: there are no labels, and no item has answers from three raters, so "
    "nothing shows who is wrong when two differ. The rates and probabilities rest on the assumption that the raters "
    "are alike. Add a third rater, some labels, or one rater's known counts as its pseudo_count."
)


def fit_by_agreement(problem: Problem, reports: Mapping[str, Report]) -> dict[str, Report]:
    """Fit the sources that have no `reports` yet, with the help of those that have, and return all reports."""
    sources, readings, training = problem.sources, problem.readings, problem.training
    reports = dict(reports)

    def so_far() -> tuple[list[Source], list[Report], dict[int, TablePrior]]:
        fitted = {name: sources[name] for name in reports}
        return list(fitted.values()), list(reports.values()), table_priors(fitted, training.classes, learned=True)

    for name, crowd in sources.items():
        if isinstance(crowd, Crowd):
            # The other sources help to show which of its raters are right.
            others = OtherSources(*so_far(), training, np.ones(len(reports))) if reports else None
            start = others.start(len(training.labels)) if others else None
            reports[name] = report_of(crowd.fit_report(readings[name], training, others, start))
    if unfitted := [name for name in sources if name not in reports]:
        beliefs = consensus(*so_far(), training, np.ones(len(reports))).beliefs
        present = np.any([report.present for report in reports.values()], axis=0)
        pseudo_labelled = replace(training, labels=np.where(present, beliefs.argmax(axis=1), MISSING))
        reports |= {name: report_of(sources[name].fit_report(readings[name], pseudo_labelled)) for name in unfitted}
    elif not training.labelled.any() and _is_unidentified(*so_far(), training):
        problem.batch.ledger.remarks.append(UNIDENTIFIED)
    return reports


def _is_unidentified(
    sources: Sequence[Source], reports: Sequence[Report], priors: Mapping[int, TablePrior], training: Training
) -> bool:
    """Tell whether all sources are raters, no counts are known, and no item has answers from three of them."""
    voters = {at: reports[at] for at, prior in priors.items() if is_voter(prior)}
    crowds = [source for source in sources if isinstance(source, Crowd)]
    known = known_counts(sources, training) or any(crowd.pseudo_count for crowd in crowds)
    if known or len(voters) + len(crowds) < len(sources):
        return False
    votes = answers_of(voters, priors, len(training.labels), len(training.classes))
    return bool(votes.totals.max() + sum(crowd.most_raters_ for crowd in crowds) < 3)
