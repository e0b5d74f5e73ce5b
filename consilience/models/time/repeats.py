"""Learn how often a working source repeats its reading exactly, so that a steady source is not called frozen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Final

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.sources.base import Source
from consilience.models.time.chain import RUN_STAGES, Chain

#: A run in the training data is a freeze if it is this many times the 99th percentile of the source's run lengths, and
#: no other such run has the same reading.
FROZEN_RUN: Final = 10.0


def repeat_chances(kinds: Integers, runs: Integers, marks: Integers, recording: Integers, sizes: list[int]) -> Floats:
    """Return `Chain.repeats`, from the (rows, sources) `kinds`, `runs` and `marks`.

    `sizes` has each source's number of kinds. The hazard that a run ends is estimated for each kind and stage.
    """
    blocks = []
    stages = len(RUN_STAGES) + 1
    for kind, run, mark, size in zip(kinds.T, runs.T, marks.T, sizes, strict=True):
        present = np.flatnonzero(run >= 0)
        present = present[~_is_frozen(run[present], mark[present])]
        followed = recording[present[1:]] == recording[present[:-1]]
        earlier, later = present[:-1][followed], present[1:][followed]
        cells = kind[earlier] * stages + np.searchsorted(RUN_STAGES, run[earlier] + 1, side="right")
        tries, ends = (np.bincount(cells, w, size * stages).reshape(size, stages) for w in (None, run[later] == 0))
        hazard = np.empty((size, stages))
        expected = np.full(size, (ends[:, 0].sum() + 0.5) / (tries[:, 0].sum() + 1))
        for stage in range(stages):
            seen = (ends[:, stage] + expected) / (tries[:, stage] + 1)
            # The counts may lower the hazard but never raise it. A state may have been seen only in a changeable
            # period, and all the longest training runs ended, which does not rule out a longer one.
            hazard[:, stage] = np.minimum(seen, expected)
            # The odds that a run ends are expected to halve each time that its length doubles.
            aged = hazard[:, stage] / 2
            expected = aged / (aged + 1 - hazard[:, stage])
        blocks.append(1 - hazard)
    return np.vstack(blocks)


def _is_frozen(run: Integers, mark: Integers) -> Booleans:
    """Mark the repeats in which a source froze during training, so that they are not learned as normal.

    Such a run is far longer than the source's others. A meter at rest has long runs too, but always at one reading.
    """
    starts = np.flatnonzero(run == 0)
    lengths = np.diff(starts, append=len(run))
    is_long = lengths >= FROZEN_RUN * np.quantile(lengths, 0.99, method="lower") if len(run) else lengths > 0
    readings, counts = np.unique(mark[starts][is_long], return_counts=True)
    return np.repeat(is_long & np.isin(mark[starts], readings[counts == 1]), lengths) & (run > 0)


def with_states(chain: Chain, before: Mapping[str, Source], after: Mapping[str, Source]) -> Chain:
    """Extend `repeats` to sources that have gained states. A repeat of a new state is no evidence of freezing."""
    blocks = np.split(chain.repeats, chain.repeat_rows[1:])
    for at, (old, new) in enumerate(zip(before.values(), after.values(), strict=True)):
        if old.states_ is not None and new.states_ is not None:
            rows = dict(zip(old.states_, blocks[at], strict=True))
            blocks[at] = np.array([rows.get(state, np.ones(chain.repeats.shape[1])) for state in new.states_])
    sizes = list(map(len, blocks))
    return replace(chain, repeats=np.vstack(blocks), repeat_rows=np.cumsum(sizes) - sizes)
