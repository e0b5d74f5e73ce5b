"""Labels pass through xarray unchanged."""

from datetime import datetime

import numpy as np
import pytest
import xarray as xr

from consilience.core.labelled import labels_variable


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["oak", None]),
        np.array([[datetime(2020, 1, 1), None]]),
        np.array([2**70, None, True]),
        np.array(None),
        np.array(["oak", "elm"]),
        np.array(["2020-01-01"], "datetime64[s]"),
    ],
)
def test_labels_are_neither_converted_nor_copied(labels):
    variable = labels_variable(("sample", "rank")[: labels.ndim], labels)
    held = xr.Dataset({"decision": variable})["decision"].data
    assert type(held) is np.ndarray
    assert (held.dtype, held.tolist()) == (labels.dtype, labels.tolist())
    assert np.shares_memory(held, labels)
