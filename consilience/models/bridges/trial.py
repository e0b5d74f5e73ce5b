"""Make the rows on which an exported file is checked.

A model stores the reports of its validation sample, but seldom the readings. So readings are generated that give nearly
the same reports.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import Floats
from consilience.models.learning.rows import TrainingRows
from consilience.models.model import FittedModel
from consilience.models.sources.centres import squared_distances

_ROWS, _CANDIDATES = 400, 2000
# In the second half of the rows, each source is also dropped with this probability.
_LEFT_OUT = 0.3


def trial_rows(model: FittedModel, sample: TrainingRows, described: list[dict[str, Any]]) -> list[Floats]:
    """Return (rows, fields) readings for each source: the stored ones, or generated ones with the nearest reports."""
    rng = np.random.default_rng(0)
    sample = sample.take(rng.choice(len(sample.labels), _ROWS)) if len(sample.labels) else sample
    found = []
    for at, (source, about, real) in enumerate(zip(model.sources.values(), described, sample.reports, strict=True)):
        candidates = source.trial_readings(np.tile(np.array(about["example"], float), (_CANDIDATES, 1)), rng)
        reports = source.report_array(candidates)
        if not len(real.values):
            found.append(candidates[:_ROWS])
            continue
        if reports.ndim == 1:
            distances = (real.values[:, None] != reports) + rng.random((_ROWS, _CANDIDATES)) / 2
        else:
            distances = squared_distances(_hellinger_points(real.values), _hellinger_points(reports))
        left_out = ~real.present | (rng.random(_ROWS) < _LEFT_OUT * (np.arange(_ROWS) >= _ROWS / 2))
        found.append(np.where(left_out[:, None], np.nan, sample.numbers.get(at, candidates[distances.argmin(axis=1)])))
    return found


def as_python(described: Mapping[str, Any], values: Floats) -> Any:
    """Convert an input of the graph to the readings that `predict_proba` takes."""
    frame = pd.DataFrame(values, columns=described["fields"])
    if "states" in described:
        positions = np.nan_to_num(values[:, 0], nan=-1).astype(int)
        frame[frame.columns[0]] = pd.Series(
            np.array([*described["states"], None], dtype=object)[positions], dtype=object
        )
    return frame.iloc[:, 0] if values.shape[1] == 1 else frame


def _hellinger_points(likelihoods: Floats) -> Floats:
    """Map likelihoods to points whose Euclidean distances are proportional to Hellinger distances."""
    likelihoods = np.nan_to_num(likelihoods) + 1e-300
    return np.sqrt(likelihoods / likelihoods.sum(axis=1, keepdims=True))
