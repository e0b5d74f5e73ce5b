"""Choose the variable elimination order. Eliminating a node makes a clique of it and its current neighbours.

Finding the best order is NP-hard, and no greedy heuristic wins on all networks. So several are tried, for as long as
smaller cliques could repay the time of the search.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, islice
from math import inf, prod
from random import Random
from typing import NamedTuple

from consilience.core.wording import listing
from consilience.inference.network import Network, Scope

# Trying one more order takes about as long as passing messages through this many clique states per node.
_STATES_OF_A_TRY = 20_000
_MOST_TRIES, _SWEEPS = 26, 2
# Once each heuristic has been tried, it is repeated with its scores perturbed by log-normal noise of this scale.
_NOISE = 0.3
# The largest factors that another heuristic, and then noise, might save. Beyond those a missed budget is hopeless.
_GAIN_BY_RULE, _GAIN_BY_NOISE = 1000, 4
# No machine has the memory for this many states, so counting stops here.
_COUNTED_STATES = 10**15

Neighbours = dict[int, set[int]]


class Elimination(NamedTuple):
    """The `cliques` in order, each with its eliminated node last, and their total number of `states`."""

    cliques: list[Scope]
    states: int

    @property
    def order(self) -> list[int]:
        return [clique[-1] for clique in self.cliques]


def eliminate(
    network: Network, nodes: Iterable[int], max_states: float = inf, known: Sequence[int] = ()
) -> Elimination:
    """Eliminate those of the `nodes` that are not leaves. The `nodes` must include all their ancestors.

    The result is no worse than the `known` order, which may list further nodes. A total of more than `max_states`
    clique states raises an error.
    """
    nodes, sizes = list(nodes), network.sizes
    neighbours: Neighbours = {node: set() for node in nodes if node not in network.leaves}
    for node in nodes:
        scope = network.parents[node] if node in network.leaves else network.family(node)
        for member in scope:
            neighbours[member].update(scope)
            neighbours[member].remove(member)
    free = list(_simplicial_cliques(neighbours))
    free_states = sum(map(network.size, free))
    best = _search(neighbours, sizes, max_states - free_states, known)
    best = Elimination(free + best.cliques, free_states + best.states)
    if best.states > min(max_states, _COUNTED_STATES):
        raise ValueError(_too_wide(network, best, max_states))
    return best


def _search(neighbours: Neighbours, sizes: Sequence[int], max_states: float, known: Sequence[int]) -> Elimination:
    tries = _tries(neighbours, sizes, known)
    best = _counted(next(tries), sizes, _COUNTED_STATES)
    for tried, cliques in enumerate(islice(tries, _MOST_TRIES if neighbours else 0)):
        search_cost = max(tried + 1 - _SWEEPS, 1) * _STATES_OF_A_TRY * len(neighbours)
        repays = best.states > min(search_cost, max_states)
        gain = _GAIN_BY_RULE if tried < _SWEEPS + len(_RULES) else _GAIN_BY_NOISE
        is_hopeless = tried >= _SWEEPS and best.states > min(gain * max_states, _COUNTED_STATES)
        if is_hopeless or not repays:
            break
        best = min(best, _counted(cliques, sizes, min(best.states, _COUNTED_STATES)), key=lambda found: found.states)
    return best


def _tries(neighbours: Neighbours, sizes: Sequence[int], known: Sequence[int]) -> Iterator[Iterator[Scope]]:
    """Yield the cliques of each candidate order lazily, the most promising order first."""
    is_known = neighbours.keys() <= set(known)
    yield _in_order(neighbours, known) if is_known else _greedy(neighbours, sizes, _min_fill, None)
    # A sweep from the leaves or from the roots suits grids, and networks that repeat over time.
    yield _in_order(neighbours, sorted(neighbours, reverse=True))
    yield _in_order(neighbours, sorted(neighbours))
    for tried, rule in enumerate(cycle(_RULES)):
        yield _greedy(neighbours, sizes, rule, Random(tried) if tried >= len(_RULES) else None)


def _in_order(neighbours: Neighbours, order: Sequence[int]) -> Iterator[Scope]:
    neighbours = {node: set(around) for node, around in neighbours.items()}
    yield from (_remove(neighbours, node) for node in order if node in neighbours)


def _counted(cliques: Iterator[Scope], sizes: Sequence[int], most: float) -> Elimination:
    """Take the cliques until they end, or have more than `most` states."""
    taken, states = [], 0
    for clique in cliques:
        taken.append(clique)
        states += prod(sizes[node] for node in clique)
        if states > most:
            break
    return Elimination(taken, states)


def _remove(neighbours: Neighbours, node: int) -> Scope:
    """Join a node's neighbours to each other, take it out, and return its clique."""
    around = neighbours.pop(node)
    for other in around:
        neighbours[other] |= around
        neighbours[other] -= {other, node}
    return (*sorted(around), node)


def _simplicial_cliques(neighbours: Neighbours) -> Iterator[Scope]:
    """Eliminate the nodes that add no fill-in edge, children first. That is always optimal, and finishes a tree."""
    pending = sorted(-node for node in neighbours)
    while pending:
        node = -heapq.heappop(pending)
        around = neighbours.get(node)
        if around is not None and all(len(around & neighbours[other]) == len(around) - 1 for other in around):
            yield _remove(neighbours, node)
            for other in around:
                heapq.heappush(pending, -other)


def _min_fill(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    around = neighbours[node]
    return sum(len(around - neighbours[other]) - 1 for other in around)


def _weighted_min_fill(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    """Weight each fill-in edge by its number of joint states."""
    around = neighbours[node]
    return sum(sizes[a] * sizes[b] for a in around for b in around - neighbours[a] if a < b)


def _weighted_min_fill_per_state(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    return _weighted_min_fill(neighbours, sizes, node) / sizes[node]


def _min_weight(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    """Score a node by its clique's states, but still put first any node that adds no fill-in edge."""
    states = sizes[node] * prod(sizes[other] for other in neighbours[node])
    return states if _min_fill(neighbours, sizes, node) else 0


_Rule = Callable[[Neighbours, Sequence[int], int], float]
_RULES: list[_Rule] = [_weighted_min_fill_per_state, _min_weight, _weighted_min_fill, _min_fill]


def _greedy(neighbours: Neighbours, sizes: Sequence[int], rule: _Rule, noise: Random | None) -> Iterator[Scope]:
    """Repeatedly eliminate the node with the lowest score under `rule`, breaking ties by the size of its clique."""

    def rank(node: int) -> tuple[float, int, int]:
        states = sizes[node] * prod(sizes[other] for other in neighbours[node])
        # A node with a huge clique is slow to score, and could not be chosen yet anyway.
        score = rule(neighbours, sizes, node) if states <= _COUNTED_STATES else inf
        return score * (noise.lognormvariate(0, _NOISE) if noise else 1), states, -node

    neighbours = {node: set(around) for node, around in neighbours.items()}
    ranks = {node: rank(node) for node in neighbours}
    pending = sorted(ranks.values())
    while ranks:
        lowest = heapq.heappop(pending)
        node = -lowest[-1]
        if ranks.get(node) == lowest:
            around = neighbours[node]
            # A score changes for the neighbours, and for any node that lies beside both ends of a new edge.
            beside = (neighbours[a] & neighbours[b] for a in around for b in around - neighbours[a] if a < b)
            changed = around.union(*beside) - {node}
            del ranks[node]
            yield _remove(neighbours, node)
            for other in sorted(changed):
                ranks[other] = rank(other)
                heapq.heappush(pending, ranks[other])


def _too_wide(network: Network, found: Elimination, max_states: float) -> str:
    largest = max(found.cliques, key=network.size)
    clique = f"The largest clique joins {listing((network.names[node] for node in largest), most=30)}."
    mend = "Remove edges among these nodes, or give them fewer states"
    if found.states > _COUNTED_STATES:
        return f"Exact inference needs cliques of over 10^15 states in all, which no memory holds. {clique} {mend}."
    return (
        f"Exact inference needs cliques of {found.states:,} states in all, or {8e-9 * found.states:,.2f} GB of "
        f"tables, and the budget is {max_states:,}. {clique} {mend}, or if you have the memory, give "
        f"cs.compile max_states={found.states:_} or more."
    )
