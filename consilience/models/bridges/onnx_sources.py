"""Each built-in kind of source as a step from one array of floats to its report, in the array API.

Where Python would refuse a reading, such as a negative probability, a graph cannot: that reading is missing.
"""

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from consilience.core.numerics import MISSING, Array
from consilience.core.wording import show
from consilience.models.sources.answer import FIELDS, Answer
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.crowd import Crowd
from consilience.models.sources.embedding import Embedding
from consilience.models.sources.features import Features
from consilience.models.sources.measurement import Measurement
from consilience.models.sources.scores import Scores
from consilience.models.trust.messages import log_softmax
from consilience.models.trust.numbers import converted
from consilience.models.trust.reports import Likelihoods, Report, States

# Distances are summed over so many features at a time, which bounds the memory that a batch needs.
_FEATURES_A_STEP = 8


def require_exportable(name: str, source: Source) -> None:
    if isinstance(source, Crowd):
        problem = "a Crowd, whose answers are no fixed columns. Give each rater a column of votes."
    elif isinstance(source, Embedding):
        problem = "an Embedding, whose refusal of unknown things needs Python. Declare it as Features()."
    elif type(source) not in (Answer, Category, Features, Measurement, Scores):
        problem = f"a {type(source).__name__}, your own kind. Run it yourself, and declare its output as Scores()."
    elif (
        isinstance(source, Features)
        and source.estimator is not None
        and type(source.estimator) is not KernelDiscriminant
    ):
        problem = (
            f"run by a {type(source.estimator).__name__}. Export that yourself, and declare its output as Scores()."
        )
    else:
        return
    raise ValueError(f"Source {show(name)} cannot be exported: it is {problem}")


def describe(name: str, source: Any, classes: Array) -> dict[str, Any]:
    """Say what the input of a source holds. `example` is a reading that it would take as familiar."""
    about: dict[str, Any] = {"name": name, "kind": type(source).__name__}
    if isinstance(source, Answer):
        confidence = float(np.median(source.edges_)) if len(source.edges_) else None
        return about | {"fields": list(FIELDS), "states": source.answers_.values_, "example": [0, confidence]}
    if isinstance(source, Category):
        return about | {"fields": [name], "states": source.values_, "example": [0]}
    if isinstance(source, Measurement):
        return about | {"fields": [name], "example": [float(np.median(np.nan_to_num(source.typical_readings())))]}
    if isinstance(source, Scores):
        fields = classes[source.scored_classes()].tolist()
        neutral = {"probability": 1 / max(len(fields), 2), "logit": 0, "likelihood": 1}[source.kind]
        return about | {"fields": fields, "scale": source.kind, "example": [neutral] * len(fields)}
    fields, trained = source.fields_, source.trained_
    vectors = 0 if trained.classifier is None else len(trained.classifier.landmarks_)
    example = [0] * len(fields) if trained.medians is None else trained.medians.tolist()
    return about | {"fields": fields, "example": example, "training_vectors": vectors}


def report(source: Any, values: Any, classes: int) -> Report:
    """Return what the source reports on (rows, fields) `values`."""
    xp = array_namespace(values)
    if isinstance(source, Answer):
        codes, levels = _codes(values[:, 0], source.answers_), source.graded_levels
        level = xp.where(xp.isnan(values[:, 1]), levels - 1, _level(values[:, 1], source.edges_))
        return States(xp.where(codes >= 0, codes * levels + level, MISSING))
    if isinstance(source, Category):
        return States(_codes(values[:, 0], source))
    if isinstance(source, Measurement):
        usable = xp.isfinite(values[:, 0]) & _familiar(source, values)
        return States(xp.where(usable, _level(values[:, 0], source.edges_), MISSING))
    usable, ratios = (
        _scores(source, values, classes) if isinstance(source, Scores) else _features(source, values, classes)
    )
    return Likelihoods(xp.where(usable[:, None], ratios, xp.nan))


def like(values: Any, constant: Any) -> Any:
    """Bring a record of NumPy arrays into the library of `values`, with floats in single precision."""
    xp = array_namespace(values)
    return converted(
        constant, lambda _, array: xp.asarray(array.astype(np.float32) if array.dtype.kind == "f" else array)
    )


def _codes(values: Any, category: Category) -> Any:
    xp = array_namespace(values)
    usable = (values >= 0) & (values < len(category.values_)) & (xp.floor(values) == values)
    for code in category.void_codes_:
        usable = usable & (values != code)
    return xp.astype(xp.where(usable, values, MISSING), xp.int64)


def _level(values: Any, edges: Array) -> Any:
    xp = array_namespace(values)
    return xp.sum(xp.astype(values[:, None] > like(values, np.append(edges, np.inf)), xp.int64), axis=1)


def _familiar(source: Measurement | Features, values: Any) -> Any:
    return True if source.range_ is None else ~like(values, source.range_).unfamiliar(values)


def _scores(source: Scores, values: Any, classes: int) -> tuple[Any, Any]:
    xp, scored, prior = array_namespace(values), source.scored_classes(), source.prior_
    if source.kind == "logit":
        allowed = values < xp.inf
    else:
        allowed = (values >= 0) & (values < (1.001 if source.kind == "probability" else xp.inf))
    spread = np.eye(classes)[scored]
    if source.positive is not None:
        if source.kind == "probability":
            others = xp.where(values < 1, 1 - values, 0.0)
        else:
            others = xp.zeros_like(values) + (0.0 if source.kind == "logit" else 1.0)
        values, spread = xp.concat([values, others], axis=1), np.vstack([spread, 1 - spread])
        prior = np.append(prior[scored], 1 - prior[scored])
    else:
        # A class that has no column gets the mean likelihood.
        spread += np.outer(prior, 1 - spread.sum(axis=0))
    peak = xp.max(values, axis=1, keepdims=True)
    scaled = xp.exp(values - peak) if source.kind == "logit" else values / peak
    usable = xp.all(allowed, axis=1) & (peak[:, 0] > (-xp.inf if source.kind == "logit" else 0))
    return usable, scaled @ like(values, spread / (1 if source.kind == "likelihood" else prior[:, None]))


def _features(source: Features, values: Any, classes: int) -> tuple[Any, Any]:
    xp, trained = array_namespace(values), source.trained_
    usable = xp.any(~xp.isnan(values), axis=1) & ~xp.any(xp.isinf(values), axis=1) & _familiar(source, values)
    if trained.classifier is None:
        return usable & False, values[:, :1] * like(values, np.ones(classes))
    spread = np.eye(classes)[[trained.classes.tolist().index(label) for label in trained.classifier.classes_.tolist()]]
    counts = spread @ trained.counts
    filled = xp.where(xp.isfinite(values), values, like(values, trained.medians))
    ratios = _discriminant(trained.classifier, filled) @ like(values, spread * counts.sum() / counts[:, None])
    # A class that the classifier never saw gets the ratio 1.
    return usable, ratios + like(values, 1 - spread.sum(axis=0))


def _discriminant(model: KernelDiscriminant, values: Any) -> Any:
    xp = array_namespace(values)
    rooted, mean, scale = like(values, (model.rooted_, model.mean_, model.scale_))
    landmarks, dual = like(values, (model.landmarks_.T, model.dual_))
    coef, intercept, log_prior = like(values, (model.coef_, model.intercept_, model.log_prior_))
    values = (xp.where(rooted, xp.sign(values) * xp.sqrt(xp.abs(values)), values) - mean) / scale
    width = len(model.mean_)
    steps = [slice(start, min(start + _FEATURES_A_STEP, width)) for start in range(0, width, _FEATURES_A_STEP)]
    distances = sum(xp.sum(xp.abs(values[:, at, None] - landmarks[at, :]), axis=1) for at in steps)
    by_linear, by_kernel, by_prior = model.weights_.tolist()
    scores = by_linear * (values @ coef + intercept) + by_kernel * (xp.exp(distances / -model.width_) @ dual)
    beyond = xp.min(distances, axis=1, keepdims=True) / model.reach_
    return xp.exp(log_softmax(scores / xp.where(beyond > 1, beyond * beyond, 1.0) + by_prior * log_prior))
