"""The engine that answers for a fitted model."""

from consilience.models.engines.base import Engine
from consilience.models.engines.bayes import BayesEngine
from consilience.models.engines.belief import BeliefEngine
from consilience.models.model import FittedModel


def engine_of(model: FittedModel) -> Engine:
    return BayesEngine(model) if model.belief is None else BeliefEngine(model)
