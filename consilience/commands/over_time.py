"""Predict for the recordings in a table, and report which sources failed in them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.wording import counted
from consilience.models.bayes import BayesFusion
from consilience.models.fusion import Fusion
from consilience.tables.answers import Policy, answers, failures
from consilience.tables.journal import Journal
from consilience.tables.streaming import NewRows
from consilience.tables.timing import Timing

FAILED = "Failed, and given less weight or none"
_MOST_NAMED = 8


def answered(
    fusion: Fusion, chunks: Iterator[NewRows], policy: Policy, journal: Journal, *, look_ahead: bool
) -> Iterator[xr.Dataset]:
    """Yield each chunk's answers: over time if the rows have timing, and else row by row. Smoothing reads all rows."""
    if (first := next(chunks, None)) is None:
        return
    chunks, done, failed = chain([first], chunks), 0, Counter[str]()
    infer: Callable[..., xr.Dataset] = fusion.infer
    if first.timing is None:
        if fusion.model_.chain is not None:
            journal.remark("Each row was answered by itself. To use time, name a column with --sequence or --time.")
        elif not look_ahead:
            raise ValueError("--no-look-ahead goes with a model that was fitted with --sequence or --time.")
    elif not isinstance(fusion, BayesFusion) or fusion.model_.chain is None:
        raise ValueError("This model was fitted row by row. Fit it with --sequence or --time, or leave those out here.")
    elif policy.coverage is not None:
        raise ValueError(
            "--coverage holds only for independent rows. To predict row by row, --ignore the sequence and time columns."
        )
    elif look_ahead:
        chunks = iter([concatenated(list(chunks))])
    else:
        infer = fusion.stream().infer
    for rows in chunks:
        result = answers(fusion, rows, done, policy, partial(infer, **rows.timing._asdict()) if rows.timing else None)
        if rows.timing is not None:
            failed.update(name for names in failures(result) if names for name in names.split("|"))
            result = (
                _with_named_episodes(result, rows.timing) if look_ahead else result.drop_dims(["episode", "detail"])
            )
        yield result
        done += result.sizes["sample"]
    if failed:
        parts = [f"{name} in {counted(count, 'row')}" for name, count in failed.most_common()]
        journal.remark(f"{FAILED}: {'; '.join(parts[:_MOST_NAMED])}{'; and others' * (len(parts) > _MOST_NAMED)}.")


def concatenated(chunks: list[NewRows]) -> NewRows:
    """Concatenate the chunks of a table."""

    def joined(parts: Any) -> Any:
        parts = list(parts)
        return None if parts[0] is None else pd.concat(parts)

    first = chunks[0]
    return replace(
        first,
        X={name: joined(chunk.X[name] for chunk in chunks) for name in first.X},
        ids=joined(chunk.ids for chunk in chunks),
        carried=joined(chunk.carried for chunk in chunks),
        timing=first.timing and Timing(*map(joined, zip(*(chunk.timing or () for chunk in chunks), strict=True))),
    )


def _with_named_episodes(result: xr.Dataset, timing: Timing) -> xr.Dataset:
    """Identify the first and last row of each failure episode by the ids that the answers use."""
    episodes = result["episodes"].copy()
    for end in ("first", "last"):
        positions = timing.sequences.index.get_indexer(episodes.sel(detail=end).to_numpy())
        episodes.loc[{"detail": end}] = np.array(result["sample"].to_numpy()[positions].tolist(), dtype=object)
    return result.assign(episodes=episodes)
