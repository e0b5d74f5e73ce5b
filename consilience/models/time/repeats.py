"""Learn how often a working source repeats its reading exactly, so that one that rightly does is not called frozen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Final

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.sources.base import Source
from consilience.models.time.chain import RUN_STAGES, Chain

#: A lone run in training is a failure if it is this many times as long as all but a hundredth of the source's runs.
FROZEN_RUN: Final = 10.0


def repeat_chances(kinds: Integers, runs: Integers, marks: Integers, recording: Integers, sizes: list[int]) -> Floats:
    """Return the `repeats` of a chain, from (rows, sources) `kinds`, `runs` and `marks`. `sizes` counts the kinds."""
    blocks = []
    stages = len(RUN_STAGES) + 1
    for kind, run, mark, size in zip(kinds.T, runs.T, marks.T, sizes, strict=True):
        heard = np.flatnonzero(run >= 0)
        heard = heard[~_is_frozen(run[heard], mark[heard])]
        followed = recording[heard[1:]] == recording[heard[:-1]]
        earlier, later = heard[:-1][followed], heard[1:][followed]
        cells = kind[earlier] * stages + np.searchsorted(RUN_STAGES, run[earlier] + 1, side="right")
        tries, ends = (np.bincount(cells, w, size * stages).reshape(size, stages) for w in (None, run[later] == 0))
        ending = np.empty((size, stages))
        expected = np.full(size, (ends[:, 0].sum() + 0.5) / (tries[:, 0].sum() + 1))
        for stage in range(stages):
            seen = (ends[:, stage] + expected) / (tries[:, stage] + 1)
            # Counts may only make a repeat likelier than expected. A state may have been seen in one restless hour,
            # and the longest runs in training all ended, which is no reason to think that a longer one cannot be.
            ending[:, stage] = np.minimum(seen, expected)
            # The odds that a run ends are expected to halve each time that its length doubles.
            aged = ending[:, stage] / 2
            expected = aged / (aged + 1 - ending[:, stage])
        blocks.append(1 - ending)
    return np.vstack(blocks)


def _is_frozen(run: Integers, mark: Integers) -> Booleans:
    """Mark the repeats in which a source froze in training, lest they pass for its habit.

    Such a run is far longer than the source's others. A meter at rest has long runs too, but always at one reading.
    """
    starts = np.flatnonzero(run == 0)
    lengths = np.diff(starts, append=len(run))
    is_long = lengths >= FROZEN_RUN * np.quantile(lengths, 0.99, method="lower") if len(run) else lengths > 0
    readings, counts = np.unique(mark[starts][is_long], return_counts=True)
    return np.repeat(is_long & np.isin(mark[starts], readings[counts == 1]), lengths) & (run > 0)


def with_states(chain: Chain, before: Mapping[str, Source], after: Mapping[str, Source]) -> Chain:
    """Follow sources that have gained states. Nothing is known of a new one's repeats, so they are no evidence."""
    blocks = np.split(chain.repeats, chain.repeat_rows[1:])
    for at, (old, new) in enumerate(zip(before.values(), after.values(), strict=True)):
        if old.states_ is not None and new.states_ is not None:
            rows = dict(zip(old.states_, blocks[at], strict=True))
            blocks[at] = np.array([rows.get(state, np.ones(chain.repeats.shape[1])) for state in new.states_])
    sizes = list(map(len, blocks))
    return replace(chain, repeats=np.vstack(blocks), repeat_rows=np.cumsum(sizes) - sizes)
