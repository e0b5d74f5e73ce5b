"""A Numba kernel that runs a `Contraction` row by row, and visits only the observed state of each observed node.

All tables lie in one flat array. A step lists its axes as (node, stride in the result, stride in the left table, stride
in the right table), with the stride 0 where a table lacks the node.
"""

from collections import defaultdict

import numpy as np

from consilience.core.kernels import inline, kernel
from consilience.core.numerics import Floats, Integers
from consilience.inference.contraction import ONE, Contraction, Step
from consilience.inference.network import Scope
from consilience.inference.plan import Plan

# The innermost loop covers as many of the result's nodes as fit within this number of joint states.
_INNER_STATES = 512


class CompiledContraction:
    """The compiled equivalent of the NumPy steps in `ProbabilityRun`."""

    def __init__(self, plan: Plan, contraction: Contraction) -> None:
        network = self._network = plan.network
        orders = [tuple(sorted(scope)) for scope in contraction.scopes]
        for table, (scope, _) in contraction.constants.items():
            orders[table] = scope
        for table, message in contraction.entries.items():
            orders[table] = message.scope
        constants = [np.ones(1), *(values.ravel() for _, values in contraction.constants.values())]
        self._constants = np.concatenate(constants)
        starts, self._answers_start = _places(contraction, list(map(network.size, orders)))
        products = list(contraction.steps)
        # One more step copies each answer to its columns, at the end of the array.
        for table, answer in zip(contraction.answers, plan.answers, strict=True):
            products.append(Step(len(orders), table, ONE))
            starts[len(orders)] = self._answers_start + answer.columns.start
            orders.append(answer.message.scope)
        strides = list(map(self._strides, orders))
        steps = []
        axes: list[tuple[int, int, int, int]] = []
        for out, left, right in products:
            a, b, c = strides[out], strides[left], strides[right]
            steps.append((starts[out], starts[left], starts[right], len(axes)))
            axes += [(node, a.get(node, 0), b.get(node, 0), c.get(node, 0)) for node in a | b | c]
        self._steps = np.array([*steps, (0, 0, 0, len(axes))], dtype=np.int64)
        self._axes = np.array(axes, dtype=np.int64).reshape(-1, 4)
        self._most_terms = max(network.size(set(orders[left]).difference(orders[out])) for out, left, _ in products)
        self._sizes = np.array(network.sizes, dtype=np.int64)
        # Hard evidence fixes a node's state, unless the node's own forward message is wanted. Leaves are in no clique.
        free = network.leaves | {output.node for output in plan.outputs if output.kind == "forward"}
        binding = [not (port.soft or port.smoothing or port.node in free) for port in plan.ports]
        self._ports = np.flatnonzero(binding)
        self._nodes = [plan.ports[position].node for position in self._ports]

    def _strides(self, order: Scope) -> dict[int, int]:
        strides, stride = {}, 1
        for node in reversed(order):
            strides[node] = stride
            stride *= self._network.sizes[node]
        return strides

    def run(self, entries: dict[int, Floats], codes: Integers, out: Floats) -> None:
        states = np.full((len(out), len(self._sizes)), -1, dtype=np.int64)
        states[:, self._nodes] = codes[self._ports].T
        tables = np.empty(self._answers_start + out.shape[1])
        tables[: len(self._constants)] = self._constants
        given = np.hstack([np.empty((len(out), 0)), *entries.values()])
        cells = np.zeros((3, max(_INNER_STATES, *self._network.sizes)), np.uintp)
        terms = np.zeros((3, self._most_terms), np.uintp)
        _run(self._steps, self._axes, self._sizes, states, given, len(self._constants), tables, cells, terms, out)


def _places(contraction: Contraction, sizes: list[int]) -> tuple[dict[int, int], int]:
    """Return each table's offset in the flat array, and the total size. Freed tables of equal size are reused."""
    starts, end = {}, 0
    for table in (ONE, *contraction.constants, *contraction.entries):
        starts[table], end = end, end + sizes[table]
    vacant: dict[int, list[int]] = defaultdict(list)
    for position, (out, left, right) in enumerate(contraction.steps):
        if vacant[sizes[out]]:
            starts[out] = vacant[sizes[out]].pop()
        else:
            starts[out], end = end, end + sizes[out]
        for table in {left, right}:
            if contraction.last_use.get(table) == position and table not in contraction.constants:
                vacant[sizes[table]].append(starts[table])
    return starts, end


@kernel
def _run(
    steps: Integers,
    axes: Integers,
    sizes: Integers,
    states: Integers,
    entries: Floats,
    entries_start: int,
    tables: Floats,
    cells: Integers,
    terms: Integers,
    out: Floats,
) -> None:
    """`states` has each node's observed state in each row, or -1. `cells` and `terms` are scratch space."""
    starts, outer, at = np.empty(3, np.int64), np.empty(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    answers_start = len(tables) - out.shape[1]
    for row in range(len(out)):
        for entry in range(entries.shape[1]):
            tables[entries_start + entry] = entries[row, entry]
        for column in range(out.shape[1]):
            tables[answers_start + column] = 0.0
        for step in range(len(steps) - 1):
            starts[0], starts[1], starts[2] = steps[step, 0], steps[step, 1], steps[step, 2]
            cell_count, term_count, outer_count = 1, 1, 0
            for axis in range(steps[step, 3], steps[step + 1, 3]):
                state, size = states[row, axes[axis, 0]], sizes[axes[axis, 0]]
                if state >= 0:
                    _move(starts, axes, axis, state)
                elif axes[axis, 1] == 0:
                    term_count = _extend(terms, term_count, axes, axis, size)
                elif cell_count == 1 or cell_count * size <= _INNER_STATES:
                    cell_count = _extend(cells, cell_count, axes, axis, size)
                else:
                    outer[outer_count], outer_count = axis, outer_count + 1
            # The result's remaining nodes are enumerated like the digits of an odometer.
            while True:
                _sum_products(tables, starts, cells, cell_count, terms, term_count)
                wheel = 0
                while wheel < outer_count and at[wheel] + 1 == sizes[axes[outer[wheel], 0]]:
                    _move(starts, axes, outer[wheel], -at[wheel])
                    at[wheel], wheel = 0, wheel + 1
                if wheel == outer_count:
                    break
                _move(starts, axes, outer[wheel], 1)
                at[wheel] += 1
        for column in range(out.shape[1]):
            out[row, column] = tables[answers_start + column]


@inline
def _move(starts: Integers, axes: Integers, axis: int, states: int) -> None:
    for table in range(3):
        starts[table] += states * axes[axis, 1 + table]


@inline
def _extend(offsets: Integers, count: int, axes: Integers, axis: int, size: int) -> int:
    """Extend the `offsets` of `count` joint states in the three tables by one more node. Return the new count."""
    for table in range(3):
        stride = np.uintp(axes[axis, 1 + table])
        for state in range(np.uintp(count * (size - 1))):
            offsets[table, np.uintp(count) + np.uintp(state)] = offsets[table, np.uintp(state)] + stride
    return count * size


@inline
def _sum_products(
    tables: Floats, starts: Integers, cells: Integers, cell_count: int, terms: Integers, term_count: int
) -> None:
    """Fill the listed cells of the result, four at a time to hide the latency of the additions."""
    made, left, right = np.uintp(starts[0]), np.uintp(starts[1]), np.uintp(starts[2])
    in_fours = cell_count - cell_count % 4 if term_count > 1 else 0
    for cell in range(0, in_fours, 4):
        l0, l1, l2, l3 = cells[1, cell], cells[1, cell + 1], cells[1, cell + 2], cells[1, cell + 3]
        r0, r1, r2, r3 = cells[2, cell], cells[2, cell + 1], cells[2, cell + 2], cells[2, cell + 3]
        s0 = s1 = s2 = s3 = 0.0
        for term in range(term_count):
            a, b = left + terms[1, term], right + terms[2, term]
            s0 += tables[a + l0] * tables[b + r0]
            s1 += tables[a + l1] * tables[b + r1]
            s2 += tables[a + l2] * tables[b + r2]
            s3 += tables[a + l3] * tables[b + r3]
        tables[made + cells[0, cell]], tables[made + cells[0, cell + 1]] = s0, s1
        tables[made + cells[0, cell + 2]], tables[made + cells[0, cell + 3]] = s2, s3
    for cell in range(np.uintp(in_fours), np.uintp(cell_count)):
        a, b = left + cells[1, cell], right + cells[2, cell]
        total = tables[a] * tables[b]
        for term in range(1, term_count):
            total += tables[a + terms[1, term]] * tables[b + terms[2, term]]
        tables[made + cells[0, cell]] = total
