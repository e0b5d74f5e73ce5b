"""A posterior predictive check of the raters' agreement."""

from dataclasses import replace

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.numerics import Floats, draw_columns
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.roster import rater_answers
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel

_DIMENSIONS = {"answer_share": ("rater", "answer"), "agreement": ("rater",), "unanimous": ()}


def statistics(answers: Answers, weights: Floats) -> dict[str, Floats]:
    """Return the test statistics of some answers. A statistic with no data is NaN.

    `answer_share` is how often each rater gives each answer, and `agreement` is how often another rater of the same
    item gives the same one. `unanimous` is the fraction of items with two or more raters on which all answers are the
    same.
    """
    each = weights[answers.item]
    agreeing, others = (count * each for count in answers.company())
    shape = (answers.raters, answers.classes)
    compared = np.bincount(answers.item, others, answers.items) > 0
    given = np.bincount(answers.rater * answers.classes + answers.answer, each, shape[0] * shape[1]).reshape(shape)
    alike = np.count_nonzero(answers.votes, axis=1) == 1
    with np.errstate(invalid="ignore"):
        return {
            "answer_share": given / given.sum(axis=1, keepdims=True),
            "agreement": np.bincount(answers.rater, agreeing, shape[0]) / np.bincount(answers.rater, others, shape[0]),
            "unanimous": np.divide(weights @ (alike & compared), weights @ compared),
        }


def predictive_check(model: FittedModel, state: TrainingState, posterior: xr.Dataset, batch: Batch) -> xr.DataTree:
    """Simulate the same design of raters and items under each draw, and return its statistics with the observed."""
    if not isinstance(posterior, xr.Dataset) or "confusion" not in posterior:
        raise ValueError("Give the Dataset that posterior returned, for a fusion with a Crowd or columns of votes.")
    answers = rater_answers(model, state, batch)
    raters = posterior.sizes["rater"]
    drawn = np.isin(answers.rater, np.flatnonzero(~posterior["is_rule"].to_numpy()))
    answers = replace(answers.take(drawn), raters=raters)
    rng = np.random.default_rng(state.settings.seed)
    confusion, prevalence = (
        posterior[name].transpose("chain", "draw", ...).to_numpy() for name in ("confusion", "prevalence")
    )
    simulated = []
    once = np.ones(answers.items)
    for at in np.ndindex(prevalence.shape[:2]):
        labels = rng.choice(answers.classes, answers.items, p=prevalence[at] / prevalence[at].sum())
        simulated_answers = draw_columns(confusion[at][answers.rater, labels[answers.item]], rng)
        simulated.append(statistics(replace(answers, answer=simulated_answers), once))
    observed = statistics(answers, once)
    predictive = {}
    for name, dims in _DIMENSIONS.items():
        shape = prevalence.shape[:2] + np.shape(observed[name])
        predictive[name] = ("chain", "draw", *dims), np.reshape([one[name] for one in simulated], shape)
    coordinates = {name: posterior[name].to_numpy() for name in ("rater", "answer")}
    draws = {name: posterior[name].to_numpy() for name in ("chain", "draw")}
    groups = {
        "posterior": posterior,
        "posterior_predictive": xr.Dataset(predictive, coordinates | draws),
        "observed_data": xr.Dataset({name: (dims, observed[name]) for name, dims in _DIMENSIONS.items()}, coordinates),
    }
    return xr.DataTree.from_dict(groups)
