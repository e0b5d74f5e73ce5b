"""Complete labels that name a coarse class of a hierarchy by sampling a finest class, as in stochastic EM."""

import numpy as np
from scipy.special import softmax

from consilience.core.arrays import safe_log
from consilience.core.batch import Batch
from consilience.core.numerics import Array, Floats
from consilience.models.constants import TELLING_ROWS
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel


def finest_labels(model: FittedModel, state: TrainingState, batch: Batch, labels: Array, probability: Floats) -> Array:
    """Sample a finest class under each coarse label, by the model's `probability`.

    That probability is unreliable if the model has seen few labels of the finest level. The fewer it has seen, the more
    the draw follows the product of the classifiers' uncalibrated reports.
    """
    assert model.hierarchy is not None
    logs = safe_log(probability)
    if (classifiers := model.trust.is_classifier).any():
        own = safe_log(model.reports(batch).probabilities[classifiers] / model.trust.class_shares).sum(axis=0)
        labelled = np.count_nonzero(state.rows.labels >= 0)
        logs += TELLING_ROWS / (TELLING_ROWS + labelled) * (own - logs)
    return model.hierarchy.refined(labels, softmax(logs, axis=1), np.random.default_rng(state.settings.seed))
