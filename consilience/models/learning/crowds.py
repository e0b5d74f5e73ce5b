"""Crowds and columns of votes side by side: fit a crowd beside other sources, and list all raters' answers."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.core.readings import Readings
from consilience.models.crowds.answers import Answers
from consilience.models.data.training import Training
from consilience.models.inputs import all_readings
from consilience.models.learning.agreement import OtherSources, answers_of, by_answer, is_voter, known_counts
from consilience.models.learning.state import TrainingState
from consilience.models.learning.tables import TablePrior
from consilience.models.model import FittedModel
from consilience.models.sources.base import Source
from consilience.models.sources.crowd import Crowd
from consilience.models.trust.reports import Report

UNIDENTIFIED = (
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
        warnings.warn(UNIDENTIFIED, stacklevel=5)


def rater_sources(model: FittedModel, state: TrainingState) -> dict[int, range]:
    """Number the raters: for the position of each crowd and each column of votes, return the numbers of its own."""
    numbers, first = {}, 0
    for at, source in enumerate(model.sources.values()):
        if isinstance(source, Crowd) or (at in state.priors and is_voter(state.priors[at])):
            numbers[at] = range(first, first + (len(source.raters_) if isinstance(source, Crowd) else 1))
            first = numbers[at].stop
    return numbers


def rater_answers(model: FittedModel, state: TrainingState, batch: Batch) -> Answers:
    """List the answers of all the raters in a batch. Those who are new to a crowd are numbered last."""
    numbers, names, classes = rater_sources(model, state), list(model.sources), len(model.classes)
    parts, raters = [np.empty((3, 0), dtype=np.intp)], sum(map(len, numbers.values()))
    for at, places in numbers.items():
        source = model.sources[names[at]]
        if isinstance(source, Crowd):
            answers = source.answers_in(all_readings(batch, [names[at]])[names[at]])
        else:
            report = model.report(at, names[at], batch, slice(0, batch.rows))
            answers = answers_of({at: report}, state.priors, batch.rows, classes)
        rater = answers.rater + np.where(answers.rater < len(places), places.start, raters - len(places))
        parts.append(np.array([answers.item, rater, answers.answer]))
        raters += answers.raters - len(places)
    batch.ledger.warn()
    item, rater, answer = np.hstack(parts)
    answers = Answers(item=item, rater=rater, answer=answer, items=batch.rows, raters=raters, classes=classes)
    return replace(answers, repetition=answers.seen_repetition())


def known_of_raters(model: FittedModel, state: TrainingState, raters: int) -> Floats:
    """Return the (raters, classes, answers) counts that the user gave from elsewhere."""
    known, sources = np.zeros((raters, len(model.classes), len(model.classes))), list(model.sources.values())
    for at, places in rater_sources(model, state).items():
        if isinstance(source := sources[at], Crowd):
            for rater, counts in source.known_counts().items():
                known[places[rater]] = counts
        elif (table := source.known_table(model.classes)) is not None:
            known[places.start] = by_answer(table, state.priors[at])
    return known
