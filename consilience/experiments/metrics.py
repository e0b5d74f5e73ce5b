"""Classification metrics, and their variation over folds."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.spatial.distance import jensenshannon
from scipy.special import entr

from consilience.core.numerics import Floats, Integers

# A row counts as `uncertain` if all its probabilities are this close to each other.
_UNCERTAIN = 1e-6
# As in scikit-learn, the log loss clips probabilities at this value.
_LEAST = np.finfo(float).eps
BINS = 15
METRICS = [
    "accuracy",
    "precision",
    "recall",
    "f1_macro",
    "f1_of_means",
    "log_loss",
    "calibration_error",
    "entropy",
    "jensen_shannon",
    "uncertain",
    "log_likelihood",
]


def measure(
    truth: ArrayLike, probability: Floats, decision: ArrayLike | None = None, log_likelihood: ArrayLike = np.nan
) -> xr.DataArray:
    """Score predicted probabilities against the true classes.

    Parameters
    ----------
    truth : array of int, shape (rows,)
        The column of `probability` that is each row's true class.
    probability : ndarray, shape (rows, classes)
        The predicted probabilities.
    decision : array of int, shape (rows,), optional
        The column that was decided. By default, the most probable.
    log_likelihood : array, shape (rows,), default NaN
        The log-likelihood of each row's reports, which is averaged.

    Returns
    -------
    xarray.DataArray
        Over `metric`: `accuracy`; the macro averages `precision`, `recall` and `f1_macro`; `f1_of_means`, the F1 of the
        first two averages, as in Buonanno et al. (2021); `log_loss`; the expected `calibration_error` in 15 bins; the
        mean `entropy`; the `jensen_shannon` divergence from the one-hot truth; the number of `uncertain` rows, in which
        all classes are equally probable; and the mean `log_likelihood`.

    Examples
    --------
    >>> scores = measure([1], np.full((1, 4), 0.25))
    >>> scores.sel(metric=["log_loss", "jensen_shannon"]).values.round(4)
    array([1.3863, 0.3804])
    """
    decision = probability.argmax(axis=1) if decision is None else np.asarray(decision)
    values = scores_of(np.asarray(truth), probability, decision, log_likelihood)
    return xr.DataArray(values, {"metric": METRICS}, "metric")


def scores_of(truth: Integers, probability: Floats, decision: Integers, log_likelihood: Any) -> list[float]:
    """Return the METRICS. This is called hundreds of times in a study, so it avoids scikit-learn's input checks."""
    true, decided, found = (
        np.bincount(labels, minlength=probability.shape[1]) for labels in (truth, decision, truth[decision == truth])
    )
    ratios = found / np.maximum([decided, true, (decided + true) / 2], 0.5)
    precision, recall, f1 = ratios[:, decided + true > 0].mean(axis=1)
    of_truth = probability[np.arange(len(truth)), truth]
    _, confidence, right = calibration(truth, probability, decision)
    values = {
        "accuracy": np.mean(decision == truth),
        "precision": precision,
        "recall": recall,
        "f1_macro": f1,
        "f1_of_means": 2 * precision * recall / (precision + recall or 1),
        "log_loss": -np.log(np.clip(of_truth, _LEAST, 1 - _LEAST)).mean(),
        "calibration_error": np.abs(confidence - right).sum() / len(truth),
        "entropy": entr(probability).sum(axis=1).mean(),
        "jensen_shannon": _divergence(of_truth).mean(),
        "uncertain": np.sum(np.ptp(probability, axis=1) <= _UNCERTAIN),
        "log_likelihood": np.mean(log_likelihood),
    }
    return [float(values[name]) for name in METRICS]


def confusion(truth: Integers, decision: Integers, classes: int) -> Integers:
    """Return the confusion matrix, with a row for each true class and a column for each decision."""
    return np.bincount(truth * classes + decision, minlength=classes**2).reshape(classes, classes)


def by_class(confusion: xr.DataArray) -> xr.Dataset:
    """Compute each class's precision, recall and F1 from a confusion matrix.

    Parameters
    ----------
    confusion : xarray.DataArray
        Counts over (truth, decision) and any other dimensions, such as the `confusion` of `cross_validate`.

    Returns
    -------
    xarray.Dataset
        `precision`, `recall` and `f1` over `label` and the other dimensions. An undefined ratio, such as the precision
        of a class that was never decided, is NaN.
    """
    labels = xr.DataArray(np.arange(confusion.sizes["truth"]), {"label": confusion["truth"].to_numpy()}, "label")
    confusion = confusion.drop_vars(["truth", "decision"])
    right = confusion.isel(truth=labels, decision=labels)
    decided, true = confusion.sum("truth").isel(decision=labels), confusion.sum("decision").isel(truth=labels)
    return xr.Dataset({"precision": right / decided, "recall": right / true, "f1": 2 * right / (decided + true)})


def _divergence(right: Floats) -> Floats:
    """Return the Jensen-Shannon divergence from a one-hot truth, given the probability of the true class."""
    # Rounding can make the square of a tiny distance negative.
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(jensenshannon(np.column_stack([right, np.maximum(1 - right, 0)]), [[1, 0]], axis=1) ** 2)


def calibration(truth: Integers, probability: Floats, decision: Integers) -> Floats:
    """Return the (3, BINS) totals of equal-width confidence bins: rows, summed confidence, and correct rows."""
    confidence = probability.max(axis=1)
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return np.array([np.bincount(bins, weights, BINS) for weights in (None, confidence, decision == truth)])


def spread(scores: xr.DataArray) -> xr.Dataset:
    """Summarise scores over folds, repeats and seeds.

    Parameters
    ----------
    scores : xarray.DataArray
        Scores over any of `fold`, `repeat` and `seed`, such as the `score` of `cross_validate`.

    Returns
    -------
    xarray.Dataset
        The `mean` and the sample standard deviation `std`, over the remaining dimensions.
    """
    over = [name for name in ("seed", "repeat", "fold") if name in scores.dims]
    with np.errstate(invalid="ignore"):
        return xr.Dataset({"mean": scores.mean(over, skipna=False), "std": scores.std(over, ddof=1, skipna=False)})


def paired_differences(scores: xr.DataArray, reference: str) -> xr.Dataset:
    """Compare each model with a reference model on the same folds.

    The folds' training sets overlap, so the standard error has the correction of Nadeau and Bengio (2003).

    Parameters
    ----------
    scores : xarray.DataArray
        Scores over `model`, `fold` and any other dimensions.
    reference : str
        The name of the model to subtract.

    Returns
    -------
    xarray.Dataset
        The mean `difference` and its standard `error`, over all dimensions but `fold`, `repeat` and `seed`.
    """
    differences = spread(scores - scores.sel(model=reference, drop=True))
    runs = scores.size / differences["mean"].size
    error = differences["std"] * np.sqrt(1 / runs + 1 / (scores.sizes["fold"] - 1))
    return xr.Dataset({"difference": differences["mean"], "error": error})
