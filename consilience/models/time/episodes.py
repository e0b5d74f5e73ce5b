"""List the stretches of a recording in which a source had failed."""

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.labelled import labels_variable
from consilience.core.numerics import Floats
from consilience.models.time.chain import CONDITIONS
from consilience.models.time.recordings import Recordings

DETAILS = ("sequence", "source", "condition", "first", "last", "rows", "recovered")


def episodes(health: Floats, recordings: Recordings, index: pd.Index, sources: list[str]) -> xr.DataArray:
    """Return a table of the runs of rows in which a source is more likely failed than working, earliest first.

    `health` is (rows, sources, 3) and `index` names its rows, in the order of the `recordings`.
    """
    failed = (health[..., 0] < 0.5).T
    begins = recordings.begins
    ends = np.roll(begins, -1)
    source, first = np.nonzero(failed & (begins | ~np.roll(failed, 1, axis=1)))
    last = np.nonzero(failed & (ends | ~np.roll(failed, -1, axis=1)))[1]
    # An episode is frozen if that condition has more probability than "unrelated", summed over its rows.
    lead = np.append(0, np.cumsum(health[..., 2].T[failed] - health[..., 1].T[failed]))
    is_frozen = np.diff(lead[np.append(0, np.cumsum(last + 1 - first))]) > 0
    columns = [
        recordings.names[np.searchsorted(recordings.starts, first, side="right") - 1],
        np.array(sources)[source],
        np.array(CONDITIONS)[1 + is_frozen],
        index[first],
        index[last],
        last + 1 - first,
        ~ends[last],
    ]
    table = np.column_stack([np.fromiter(column.tolist(), object, len(first)) for column in columns])
    variable = labels_variable(("episode", "detail"), table[np.argsort(first, kind="stable")])
    return xr.Dataset({"episodes": variable}, {"detail": list(DETAILS)})["episodes"]
