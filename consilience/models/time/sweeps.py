"""The forward, backward and Viterbi passes over many rows: by a loop in NumPy, or in Numba once that repays compiling.

Arrays have the rows first, and then an axis for recordings that run in parallel. The kernels take one recording only. A
row whose `link` is NaN is a duplicate of the record before it, and changes nothing.
"""

from typing import NamedTuple

import numpy as np

from consilience.core.compiling import Kernels
from consilience.core.numerics import Booleans, Floats, Integers, log_of
from consilience.models.time import step
from consilience.models.time.chain import Chain

KERNELS = Kernels("consilience.models.time.kernels")
# One iteration of the class loop, and of the health loop, takes as long as NumPy needs for this many values.
_TURN, _HEALTH_TURN = 2**10, 2**13


class HealthEvidence(NamedTuple):
    """The inputs of the health filter. `evidence` has one more row than the others: the one before the first."""

    evidence: Floats
    kinds: Integers
    runs: Integers
    link: Floats
    health_link: Floats


def count_runs(marks: Integers, present: Booleans, begins: Booleans, last: Integers, run: Integers) -> Integers:
    """Count each reading's consecutive repeats: 0 for a new reading, and -1 for a missing one.

    Equal readings have equal (rows, sources) `marks`, and a missing one does not end a run. `last` and `run` hold each
    source's last mark and its count, which is -1 if there has been none. Both are updated in place.
    """
    if not len(marks):
        return np.empty(marks.shape, np.int32)
    if kernels := KERNELS.for_work(8 * marks.size):
        return kernels.count_runs(marks, present, begins, last, run)
    marks, present = np.vstack([last, marks]), np.vstack([run >= 0, present])
    rows = np.arange(len(marks))[:, None]
    sources = np.arange(len(run))
    latest = np.maximum.accumulate(np.where(present, rows, -1))
    begun = np.maximum.accumulate(rows[1:] * begins[:, None])
    repeated = present[1:] & (latest[:-1] >= begun) & (marks[latest[:-1], sources] == marks[1:])
    total = np.maximum(run, 0) + np.cumsum(repeated, axis=0)
    runs = total - np.maximum.accumulate(total * (present[1:] & ~repeated))
    last[:] = marks[latest[-1], sources]
    run[:] = np.where(latest[-1] >= begun[-1], runs[-1], -1)
    return np.where(present[1:], runs, -1).astype(np.int32)


def filter_health(
    chain: Chain,
    class_shares: Floats,
    inputs: HealthEvidence,
    joint: Floats,
    out: Floats | None = None,
    *,
    backwards: bool = False,
) -> Floats:
    """Return each source's health in each row, given the rows up to it. The state `joint` is updated in place.

    Going `backwards`, with the reversed chain, it returns a row's health given only the later rows.
    """
    rows, recordings, _ = inputs.runs.shape
    health = np.empty((*inputs.runs.shape, 3)) if out is None else out
    if recordings == 1 and (kernels := KERNELS.for_work(rows * (_HEALTH_TURN + 16 * joint.size))):
        kernels.filter_health(chain, class_shares, inputs, joint[0], backwards, health[:, 0])
        return health
    (evidence, kinds, runs, link, health_link), now = inputs, joint
    flat = (values.reshape(-1, *values.shape[2:]) for values in (evidence[1:], evidence[:-1], runs, link))
    all_sound = step.sound_odds(chain, class_shares, *flat).reshape(evidence[1:].shape)
    all_frozen = step.frozen_odds(chain, *(values.reshape(-1, runs.shape[2]) for values in (kinds, runs)))
    for row in range(rows)[:: -1 if backwards else 1]:
        sound, frozen = all_sound[row], all_frozen[row * recordings : (row + 1) * recordings]
        if np.isnan(link[row, 0]):
            health[row] = now.sum(axis=1)
        elif backwards:
            health[row] = now.sum(axis=1)
            now = step.predict_health(chain, step.update_health(now, sound, frozen), link[row], health_link[row])
        else:
            now = step.update_health(step.predict_health(chain, now, link[row], health_link[row]), sound, frozen)
            health[row] = now.sum(axis=1)
    joint[:] = now
    return health


def smooth_health(chain: Chain, health: Floats, backward: Floats) -> Floats:
    """Combine the forward and backward passes into the smoothed health (the two-filter formula)."""
    both = health * backward
    both /= chain.health_prior
    # Matrix products are far quicker than sums over so short an axis.
    both /= (both.reshape(-1, 3) @ np.ones(3)).reshape(*both.shape[:-1], 1)
    return both


def filter_class(
    chain: Chain, evidence: Floats, link: Floats, belief: Floats, out: Floats | None = None, *, backwards: bool = False
) -> Floats:
    """Run the forward algorithm for the class, or the backward one as in `filter_health`. `belief` is updated."""
    beliefs = np.empty_like(evidence) if out is None else out
    if len(belief) == 1 and (kernels := KERNELS.for_work(len(link) * _TURN + evidence.size)):
        kernels.filter_class(evidence, link, chain.transitions, chain.prior, belief[0], backwards, beliefs)
        return beliefs
    now = belief
    for row in range(len(link))[:: -1 if backwards else 1]:
        if np.isnan(link[row, 0]):
            beliefs[row] = now
        elif backwards:
            beliefs[row] = now
            now = step.predict_class(chain, step.normalised(now * evidence[row]), link[row])
        else:
            beliefs[row] = now = step.normalised(step.predict_class(chain, now, link[row]) * evidence[row])
    belief[:] = now
    return beliefs


def smooth(chain: Chain, evidence: Floats, link: Floats, filtered: Floats) -> Floats:
    """Return the posterior of the class given all rows, by combining the `filtered` one with a backward pass."""
    both = filter_class(chain.backwards(), evidence, link, np.tile(chain.prior, (link.shape[1], 1)), backwards=True)
    both *= filtered
    both /= chain.prior
    both /= (both.reshape(-1, len(chain.prior)) @ np.ones(len(chain.prior))).reshape(*link.shape, 1)
    return both


def likeliest_path(chain: Chain, per_row: Floats, link: Floats) -> Integers:
    """Return the most probable sequence of classes by the Viterbi algorithm, given each row's own posterior.

    Paths cannot be mixed as probabilities can. Instead the transition odds are raised to `reliance / novelty`, so that
    the path is the chain's own at a reliance of 1, and each row's own decision at 0.
    """
    if not (new := ~np.isnan(link)).all():
        return likeliest_path(chain, per_row[new], link[new])[np.cumsum(new) - 1]
    evidence = per_row / chain.prior
    moves = chain.prior * (chain.transitions / chain.prior) ** (chain.reliance / chain.novelty)
    if kernels := KERNELS.for_work(len(link) * _TURN + evidence.size):
        return kernels.likeliest_path(evidence[:, None], link, moves, chain.prior)
    best, came_from = np.zeros(len(chain.prior)), np.empty(evidence.shape, dtype=np.int16)
    for row, (share, log_evidence) in enumerate(zip(link, log_of(evidence), strict=True)):
        ways = best[:, None] + log_of(share * moves + (1 - share) * chain.prior)
        came_from[row] = ways.argmax(axis=0)
        best = ways.max(axis=0) - ways.max() + log_evidence
    path = np.empty(len(link), dtype=np.int64)
    label = best.argmax()
    for row in reversed(range(len(link))):
        path[row] = label
        label = came_from[row, label]
    return path
