"""Number the raters of a fusion, in its crowds and its columns of votes, and list their answers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.consensus import answers_of, by_answer, is_voter
from consilience.models.crowds.source import Crowd
from consilience.models.data.inputs import all_readings
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.sources.base import Source


def rater_sources(model: FittedModel, state: TrainingState) -> dict[int, range]:
    """Map the position of each crowd and each column of votes to the numbers of its raters."""
    numbers, first = {}, 0
    for at, source in enumerate(model.sources.values()):
        if isinstance(source, Crowd) or (at in state.priors and is_voter(state.priors[at])):
            numbers[at] = range(first, first + (len(source.raters_) if isinstance(source, Crowd) else 1))
            first = numbers[at].stop
    return numbers


def rater_answers(model: FittedModel, state: TrainingState, batch: Batch) -> Answers:
    """List the answers of all the raters in a batch. Raters who are new to a crowd are numbered last."""
    numbers = rater_sources(model, state)
    names = list(model.sources)
    classes = len(model.classes)
    parts = [np.empty((3, 0), dtype=np.intp)]
    raters = sum(map(len, numbers.values()))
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
    item, rater, answer = np.hstack(parts)
    answers = Answers(item=item, rater=rater, answer=answer, items=batch.rows, raters=raters, classes=classes)
    return replace(answers, repetition=answers.seen_repetition())


def known_of_raters(model: FittedModel, state: TrainingState, raters: int) -> Floats:
    """Return the (raters, classes, answers) confusion counts that the user supplied as `pseudo_count`."""
    known = np.zeros((raters, len(model.classes), len(model.classes)))
    sources = list(model.sources.values())
    for at, places in rater_sources(model, state).items():
        if isinstance(source := sources[at], Crowd):
            for rater, counts in source.known_counts().items():
                known[places[rater]] = counts
        elif (table := source.known_table(model.classes)) is not None:
            known[places.start] = by_answer(table, state.priors[at])
    return known


def crowd_names(sources: Mapping[str, Source]) -> list[str]:
    return [name for name, source in sources.items() if isinstance(source, Crowd)]


def err_together(model: FittedModel, state: TrainingState) -> bool:
    """Tell whether the raters' errors were found to be correlated."""
    crowds = [source for source in model.sources.values() if isinstance(source, Crowd)]
    return any(crowd.correlation_ for crowd in crowds) or any(prior.nu < 1 for prior in state.priors.values())
