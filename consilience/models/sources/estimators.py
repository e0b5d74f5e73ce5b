"""Prepare any scikit-learn classifier for fitting, and read probabilities from it."""

from typing import Any

import numpy as np
import sklearn
from scipy.special import softmax
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import has_fit_parameter

from consilience.core.numerics import Floats


def last_step(estimator: Any) -> Any:
    return last_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def is_frozen(estimator: Any) -> bool:
    return isinstance(last_step(estimator), FrozenEstimator)


def prepared(estimator: Any, seed: int) -> Any:
    """Return a copy that has a seed, and gives one score for each class."""
    settings = {} if isinstance(estimator, FrozenEstimator) else estimator.get_params()
    changes: dict[str, Any] = {k: seed for k, v in settings.items() if k.endswith("random_state") and v is None}
    changes |= {name: "ovr" for name in settings if name.endswith("decision_function_shape")}
    return clone(estimator).set_params(**changes) if changes else clone(estimator)


def accepts_nan(estimator: Any) -> bool:
    """Return whether it allows NaN, holds an imputer, or is a pipeline whose steps all allow NaN."""
    if isinstance(estimator, FrozenEstimator):
        return accepts_nan(estimator.estimator)
    if any(hasattr(part, "missing_values") for part in estimator.get_params().values()):
        return True
    steps = [step for _, step in getattr(estimator, "steps", [("", estimator)]) if hasattr(step, "__sklearn_tags__")]
    return all(get_tags(step).input_tags.allow_nan for step in steps)


def weight_argument(estimator: Any) -> str | None:
    """Return the name under which `fit` takes the rows' weights, if it does."""
    if sklearn.get_config()["enable_metadata_routing"] and isinstance(estimator.get_metadata_routing(), MetadataRouter):
        return "sample_weight"
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return (inner := weight_argument(last)) and f"{name}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def probabilities(classifier: Any, rows: Any) -> Floats:
    """Return `predict_proba`, or else the softmax of `decision_function`, or else one-hot predictions."""
    if hasattr(classifier, "predict_proba"):
        return classifier.predict_proba(rows)
    by_pair = getattr(last_step(classifier), "decision_function_shape", None) == "ovo" and len(classifier.classes_) > 2
    if hasattr(classifier, "decision_function") and not (by_pair and is_frozen(classifier)):
        logits = classifier.decision_function(rows)
        return softmax(np.column_stack([-logits / 2, logits / 2]) if logits.ndim == 1 else logits, axis=1)
    return (np.asarray(classifier.predict(rows))[:, None] == classifier.classes_).astype(float)
