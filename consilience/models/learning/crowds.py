"""Fit a crowd beside other sources, and say when agreement cannot tell who is right."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from consilience.core.numerics import Floats
from consilience.core.readings import Readings
from consilience.models.data.training import Training
from consilience.models.learning.agreement import OtherSources, answers_of, is_voter, known_counts
from consilience.models.learning.tables import TablePrior
from consilience.models.sources.base import Source
from consilience.models.sources.crowd import Crowd
from consilience.models.trust.reports import Report

_UNIDENTIFIED = (
    "The raters' error rates cannot be identified: there are no labels, and no item has answers from three raters, so "
    "nothing shows who is wrong when two differ. The rates and probabilities rest on the assumption that the raters "
    "are alike. Add a third rater, some labels, or one rater's known counts as its pseudo_count."
)


def crowd_report(
    crowd: Crowd,
    readings: Readings,
    training: Training,
    sources: Sequence[Source],
    reports: Sequence[Report],
    priors: Mapping[int, TablePrior],
) -> Floats:
    """Fit a crowd and have it report. The other `sources` help to show which of its raters are right."""
    if not reports:
        return crowd.fit_report(readings, training)
    others = OtherSources(sources, dict(enumerate(reports)), priors, training, np.ones(len(reports)))
    return crowd.fit_report(readings, training, others, others.start(len(training.labels)))


def warn_if_unidentified(
    sources: Sequence[Source], reports: Sequence[Report], priors: Mapping[int, TablePrior], training: Training
) -> None:
    """Warn if raters are all there is, in rows without labels, and too few of them meet."""
    voters = {at: reports[at] for at, prior in priors.items() if is_voter(prior)}
    crowds = [source for source in sources if isinstance(source, Crowd)]
    known = known_counts(sources, training) or any(crowd.pseudo_count for crowd in crowds)
    if known or len(voters) + len(crowds) < len(sources):
        return
    votes = answers_of(voters, priors, len(training.labels), len(training.classes))
    if votes.heard.max() + sum(crowd.most_raters_ for crowd in crowds) < 3:
        warnings.warn(_UNIDENTIFIED, stacklevel=5)
