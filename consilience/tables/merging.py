"""Merge the logs of several sources by time. A row never gets a reading from after its own time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from consilience.tables.cells import Column
from consilience.tables.spelling import as_text, key_of
from consilience.tables.stamps import Stamps, past_midnight

if TYPE_CHECKING:
    from consilience.tables.layouts import Request

# A reading is stale after this many of its source's usual intervals, so one lost sample leaves no missing value.
_STALE_INTERVALS = 2.0
# A log of changes repeats at most this fraction of its values. A regular interval is this close to the median.
_REPEATS, _JITTER = 0.1, 0.25


def merged(
    logs: Mapping[str, pd.DataFrame],
    keys: list[str],
    target: str | None,
    request: "Request",
    lifetimes: dict[str, float],
) -> pd.DataFrame:
    """Return the merged table, and mark the request's `held` cells. Absent `lifetimes` are estimated and added.

    The `keys` are the time and perhaps the recording. Each log has those columns, and then its own. The rows are those
    of the log with the `target`, unless that records only changes, and otherwise one for each moment of any log.
    """
    stamps = Stamps(cells := request.cells(), request.dates)
    written = pd.concat({name: log[keys].apply(as_text) for name, log in logs.items()})
    recording = pd.factorize(written[keys[1]].map(key_of))[0] if len(keys) > 1 else 0
    every = pd.DataFrame({"recording": recording, "at": stamps.seconds(Column(written[keys[0]]), ".")}, written.index)
    cells.journal.stop_at_problems(cells.source)
    every["row"], by_log = np.arange(len(every)), [every.index.codes[0], every["recording"]]
    intervals = every["at"].groupby(by_log).diff().fillna(0)
    if stamps.wraps:
        midnights = (past_midnight(intervals.to_numpy()) - intervals).round()
        every["at"], intervals = every["at"] + midnights.groupby(by_log).cumsum(), intervals + midnights
    if (back := (intervals < 0) & (intervals.groupby(by_log).transform("max") > 0)).any():
        name, row = back.idxmax()
        raise ValueError(
            f"Time runs back in row {row} of {name}. Sort it by time, or name its recordings with --sequence."
        )
    moments = {name: every.loc[name].sort_values("at", kind="stable") for name in logs}
    lifetimes |= {
        name: _lifetime(moments[name], logs[name].drop(columns=keys)) for name in logs if name not in lifetimes
    }
    rows = next((moments[name] for name, log in logs.items() if target in log and lifetimes[name] < np.inf), every)
    rows = rows.drop_duplicates(["recording", "at"]).sort_values("at", kind="stable").reset_index(drop=True)
    parts = [written.iloc[rows["row"]]]
    for name, own in moments.items():
        cells.journal.skipped(
            f"of {name} at the time of the next", own.index[own.duplicated(["recording", "at"], "last")]
        )
        last = pd.merge_asof(rows, own.assign(taken=own["at"], place=own.index), on="at", by="recording")
        if (place := last["place"].where(last["at"] - last["taken"] <= lifetimes[name])).isna().all():
            raise ValueError(f"No reading of {name} is near a row of the table. Give all times by one clock and unit.")
        parts.append(logs[name].drop(columns=keys).reindex(place))
        if (is_held := place.groupby(rows["recording"]).diff() == 0).any():
            request.held.update(dict.fromkeys(parts[-1], is_held))
            how = (
                f"for up to {lifetimes[name]:.3g}{' s' * bool(stamps.dated)}"
                if lifetimes[name] < np.inf
                else "until changed"
            )
            cells.journal.changed("Merged by time. Held", how, name, is_held.sum())
    return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)


def _lifetime(moments: pd.DataFrame, values: pd.DataFrame) -> float:
    """Return how long a log's reading stays valid.

    A log of changes has few values, rarely the same twice in a row, at irregular times. It never goes stale.
    """
    steps = moments.assign(value=values.apply(as_text).groupby(list(values)).ngroup())
    changes = steps.groupby("recording")[["at", "value"]].diff().query("at > 0")
    is_regular = len(changes) > 2 and ((changes["at"] / changes["at"].median() - 1).abs() <= _JITTER).mean() > 0.5
    has_states = steps["value"].nunique() <= max(len(steps) / 2, 3) and (changes["value"] == 0).mean() <= _REPEATS
    return (
        np.inf
        if changes.empty or (has_states and not is_regular)
        else _STALE_INTERVALS * float(changes["at"].quantile(0.75))
    )
