"""Numba versions of the loops in `sweeps.py`, for long recordings. That module documents the arguments."""

from typing import TYPE_CHECKING, Any

import numpy as np

from consilience.core.kernels import inline, kernel
from consilience.core.numerics import Booleans, Floats, Integers

if TYPE_CHECKING:
    from consilience.models.time.chain import Chain
    from consilience.models.time.sweeps import HealthEvidence

# A product over the sources is rescaled after this many factors, long before it could overflow.
_SOURCES_AT_A_TIME = 8
# With fewer classes than this, a call to BLAS costs more than it saves.
_MANY_CLASSES = 7
# With unsigned indexes, Numba omits its check for negative ones.
_ONE = np.uintp(1)


@kernel
def count_runs(marks: Integers, present: Booleans, begins: Booleans, last: Integers, run: Integers) -> Integers:
    runs = np.empty(marks.shape, np.int32)
    for row in range(len(marks)):
        for source in range(len(run)):
            before = -1 if begins[row] else run[source]
            now = (before + 1) * (marks[row, source] == last[source])
            if present[row, source]:
                runs[row, source] = now
                run[source] = now
                last[source] = marks[row, source]
            else:
                runs[row, source] = -1
                run[source] = before
    return runs


def filter_health(
    chain: "Chain", shares: Floats, inputs: "HealthEvidence", joint: Floats, backwards: bool, health: Floats
) -> None:
    moves = chain.transitions, chain.prior, chain.health_transitions, chain.health_prior
    sources = chain.steadiness, chain.response, chain.suspicion, chain.repeats, chain.repeat_rows, chain.run_stages
    arguments: tuple[Any, ...] = (*inputs, *moves, *sources, shares, joint, backwards, health)
    _filter_health(*arguments)


@kernel
def _filter_health(
    evidence: Floats,
    kinds: Integers,
    runs: Integers,
    link: Floats,
    health_link: Floats,
    transitions: Floats,
    prior: Floats,
    health_transitions: Floats,
    health_prior: Floats,
    steadiness: Floats,
    response: Floats,
    suspicion: float,
    repeats: Floats,
    repeat_rows: Integers,
    run_stages: Integers,
    shares: Floats,
    joint: Floats,
    backwards: bool,
    health: Floats,
) -> None:
    """The arrays are laid out by condition, source and class, so that most loops are long and contiguous."""
    rows = len(runs)
    classes, sources = (np.uintp(joint.shape[0]), np.uintp(joint.shape[1]))
    now = joint.T.copy().reshape(3, -1)
    spare = np.empty((3, joint.size // 3))
    by_class, spare_by_class = now.reshape(-1, len(prior)), spare.reshape(-1, len(prior))
    spread = np.empty(joint.size // 3)
    totals = np.empty(joint.size // 3)
    flat_evidence = evidence.reshape(rows + 1, -1)
    belief = np.empty(classes)
    before = np.empty(classes)
    moves = np.empty_like(transitions)
    linked = -1.0
    for turn in range(rows):
        row = np.uintp(rows - 1 - turn if backwards else turn)
        if np.isnan(link[row, 0]):
            _sum_over_classes(now, health, row)
            continue
        if link[row, 0] != linked:
            linked = link[row, 0]
            for earlier in range(classes):
                for label in range(classes):
                    moves[earlier, label] = linked * transitions[earlier, label] + (1 - linked) * prior[label]
        if backwards:
            _sum_over_classes(now, health, row)
        else:
            if classes < _MANY_CLASSES:
                _move_classes(by_class, moves, spare_by_class)
            else:
                np.dot(by_class, moves, spare_by_class)
            _move_conditions(spare, now, health_transitions, health_prior, health_link[row, 0])
        for label in range(classes):
            before[label] = now[0, label] + now[1, label] + now[2, label]
        for source in range(sources):
            overlap = 0.0
            steady = steadiness[source] * linked
            run = runs[row, 0, source]
            first = source * classes
            for label in range(classes):
                overlap += flat_evidence[row + _ONE, first + label] * flat_evidence[row, first + label] * shares[label]
            frozen = 1.0 * (run < 0)
            if run > 0:
                stage = 0
                while stage < len(run_stages) and run >= run_stages[stage]:
                    stage += 1
                frozen = 1 / repeats[repeat_rows[source] + kinds[row, 0, source], stage]
            scale, against = 1 / (1 - steady + steady * overlap), response[source] * suspicion
            in_favour = response[source] if run == 0 else against
            for at in range(first, first + classes):
                excess = flat_evidence[row + _ONE, at] * scale - 1
                now[0, at] *= 1 + against * min(excess, 0.0) + in_favour * max(excess, 0.0)
                now[2, at] *= frozen
        _pool_class_evidence(now, spread, totals, belief, before)
        if backwards:
            if classes < _MANY_CLASSES:
                _move_classes(by_class, moves, spare_by_class)
            else:
                np.dot(by_class, moves, spare_by_class)
            _move_conditions(spare, now, health_transitions, health_prior, health_link[row, 0])
        else:
            _sum_over_classes(now, health, row)
    for label in range(classes):
        for source in range(sources):
            for condition in range(3):
                joint[label, source, condition] = now[condition, source * classes + label]


@inline
def _move_classes(now: Floats, moves: Floats, out: Floats) -> None:
    classes, sources = np.uintp(len(moves)), np.uintp(len(now) // 3)
    for first in range(sources):
        second, third = first + sources, first + sources + sources
        for label in range(classes):
            sound = unrelated = frozen = 0.0
            for earlier in range(classes):
                chance = moves[earlier, label]
                sound += chance * now[first, earlier]
                unrelated += chance * now[second, earlier]
                frozen += chance * now[third, earlier]
            out[first, label], out[second, label], out[third, label] = sound, unrelated, frozen


@inline
def _move_conditions(now: Floats, out: Floats, transitions: Floats, prior: Floats, link: float) -> None:
    for condition in range(3):
        fresh = (1 - link) * prior[condition]
        from_sound = link * transitions[0, condition] + fresh
        from_unrelated = link * transitions[1, condition] + fresh
        from_frozen = link * transitions[2, condition] + fresh
        for at in range(now.shape[1]):
            out[condition, at] = from_sound * now[0, at] + from_unrelated * now[1, at] + from_frozen * now[2, at]


@inline
def _pool_class_evidence(now: Floats, spread: Floats, totals: Floats, belief: Floats, before: Floats) -> None:
    """Multiply the class evidence that the sources' joints have gained since `before`, and pass it to each."""
    classes = np.uintp(len(belief))
    sources = np.uintp(len(totals)) // classes
    for at in range(len(totals)):
        totals[at] = now[0, at] + now[1, at] + now[2, at]
    for label in range(classes):
        belief[label] = before[label]
    total = 1.0
    for first in range(0, sources, _SOURCES_AT_A_TIME):
        scale = 1 / total
        total = 0.0
        for label in range(classes):
            product, inverse = belief[label] * scale, 1 / before[label]
            for source in range(np.uintp(first), min(np.uintp(first + _SOURCES_AT_A_TIME), sources)):
                product *= totals[source * classes + label] * inverse
            belief[label] = product
            total = total + product
    for label in range(classes):
        share = belief[label] / total
        for source in range(sources):
            spread[source * classes + label] = share
    for at in range(len(totals)):
        scale = spread[at] / totals[at]
        now[0, at] *= scale
        now[1, at] *= scale
        now[2, at] *= scale


@inline
def _sum_over_classes(now: Floats, health: Floats, row: np.uintp) -> None:
    sources = np.uintp(health.shape[1])
    classes = np.uintp(now.shape[1]) // sources
    for source in range(sources):
        sound = unrelated = frozen = 0.0
        for at in range(source * classes, source * classes + classes):
            sound, unrelated, frozen = sound + now[0, at], unrelated + now[1, at], frozen + now[2, at]
        health[row, source, 0], health[row, source, 1], health[row, source, 2] = sound, unrelated, frozen


@kernel
def filter_class(
    evidence: Floats, link: Floats, transitions: Floats, prior: Floats, belief: Floats, backwards: bool, out: Floats
) -> None:
    rows = len(link)
    moved = np.empty(len(prior))
    for turn in range(rows):
        row = rows - 1 - turn if backwards else turn
        if np.isnan(link[row, 0]):
            out[row, 0] = belief
            continue
        if backwards:
            for label in range(len(prior)):
                out[row, 0, label] = belief[label]
            _multiply_in(belief, evidence, row)
        for label in range(len(prior)):
            total = 0.0
            for earlier in range(len(prior)):
                total += belief[earlier] * transitions[earlier, label]
            moved[label] = link[row, 0] * total + (1 - link[row, 0]) * prior[label]
        for label in range(len(prior)):
            belief[label] = moved[label]
        if not backwards:
            _multiply_in(belief, evidence, row)
            for label in range(len(prior)):
                out[row, 0, label] = belief[label]


@inline
def _multiply_in(belief: Floats, evidence: Floats, row: int) -> None:
    total = 0.0
    for label in range(len(belief)):
        belief[label] *= evidence[row, 0, label]
        total += belief[label]
    scale = 1 / total
    for label in range(len(belief)):
        belief[label] *= scale


@kernel
def likeliest_path(evidence: Floats, link: Floats, transitions: Floats, prior: Floats) -> Integers:
    rows, _, classes = evidence.shape
    best, reached, came_from = np.ones(classes), np.empty(classes), np.empty((rows, classes), np.int16)
    for row in range(rows):
        for label in range(classes):
            top = -1.0
            origin = 0
            fresh = (1 - link[row]) * prior[label]
            for earlier in range(classes):
                way = best[earlier] * (link[row] * transitions[earlier, label] + fresh)
                origin += (way > top) * (earlier - origin)
                top = max(top, way)
            reached[label], came_from[row, label] = top, origin
        _multiply_in(reached, evidence, row)
        best, reached = reached, best
    path = np.empty(rows, np.int64)
    label = int(best.argmax())
    for row in range(rows - 1, -1, -1):
        path[row] = label
        label = came_from[row, label]
    return path
