"""The rates that describe raters. Any array may have leading axes, such as those of posterior draws."""

import numpy as np

from consilience.core.numerics import Floats

#: The dimensions of each rate.
DIMENSIONS = {
    "accuracy": ("rater",),
    "confusion": ("rater", "label", "answer"),
    "sensitivity": ("rater", "label"),
    "specificity": ("rater", "label"),
    "prevalence": ("label",),
}


def rates(confusion: Floats, prevalence: Floats) -> dict[str, Floats]:
    """Compute the rates from (raters, classes, answers) confusion matrices and the class distribution.

    >>> found = rates(np.array([[[0.9, 0.1], [0.3, 0.7]]]), np.array([0.75, 0.25]))
    >>> [found[name].round(2).tolist() for name in ("accuracy", "sensitivity", "specificity")]
    [[0.85], [[0.9, 0.7]], [[0.7, 0.9]]]
    """
    shares = prevalence[..., None, :]
    sensitivity = np.diagonal(confusion, axis1=-2, axis2=-1).copy()
    right = shares * sensitivity
    answer_rate = np.einsum("...k,...rka->...ra", prevalence, confusion)
    return {
        "accuracy": right.sum(axis=-1) / answer_rate.sum(axis=-1),
        "confusion": confusion,
        "sensitivity": sensitivity,
        "specificity": 1 - (answer_rate - right) / (1 - shares),
        "prevalence": prevalence,
    }
