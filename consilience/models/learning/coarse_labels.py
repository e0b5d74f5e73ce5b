"""Labels that name a coarser class, which are completed as stochastic EM does."""

import numpy as np
from scipy.special import softmax

from consilience.core.arrays import safe_log
from consilience.core.batch import Batch
from consilience.core.numerics import Array, Floats
from consilience.models.constants import TELLING_ROWS
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel


def finest_labels(model: FittedModel, state: TrainingState, batch: Batch, labels: Array, probability: Floats) -> Array:
    """Draw a class under each coarse label, by the model's `probability`.

    A model that has seen few labels of the finest level knows little of it. The draw then follows what the classifiers
    say by themselves.
    """
    assert model.hierarchy is not None
    logs = safe_log(probability)
    if (classifiers := model.trust.is_classifier).any():
        own = safe_log(model.reports(batch).probabilities[classifiers] / model.trust.class_shares).sum(axis=0)
        labelled = np.count_nonzero(state.rows.labels >= 0)
        logs += TELLING_ROWS / (TELLING_ROWS + labelled) * (own - logs)
    return model.hierarchy.refined(labels, softmax(logs, axis=1), np.random.default_rng(state.settings.seed))
