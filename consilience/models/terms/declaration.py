"""A user's `structure`, as plain data that can be stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from consilience.core.numerics import Floats
from consilience.core.records import stored
from consilience.core.wording import listing, show
from consilience.inference.exchange import SUM_TOLERANCE
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.model import CLASS_NODE


@stored()
@dataclass(frozen=True, eq=False)
class Declaration:
    """The `parents` of each node, the `states` that any table names, the `tables`, and the sizes of latent nodes."""

    parents: dict[Any, tuple[Any, ...]]
    states: dict[Any, tuple[Any, ...]]
    tables: dict[Any, Floats]
    latents: dict[Any, int]
    #: The number of states of any undeclared node that is not a source. If None, such a node is an error.
    other_latents: int | None

    @classmethod
    def of(cls, structure: Any, latent_states: Any) -> "Declaration":
        """Read a pgmpy network or DAG, or a list of edges."""
        if isinstance(structure, cls):
            return structure
        is_graph = hasattr(structure, "edges")
        edges = list(structure.edges() if is_graph else structure)
        if not all(isinstance(edge, tuple | list) and len(edge) == 2 for edge in edges):
            raise ValueError(
                f"structure is {structure!r}. Give a pgmpy network or DAG, a list of (parent, child) pairs, or 'tan'."
            )
        nodes = dict.fromkeys(structure.nodes() if is_graph else (node for edge in edges for node in edge))
        parents = {node: tuple(dict.fromkeys(parent for parent, child in edges if child == node)) for node in nodes}
        by_name = isinstance(latent_states, Mapping)
        usual = 2 if by_name else latent_states
        latents = dict.fromkeys(sorted(getattr(structure, "latents", ()), key=str), usual)
        latents |= latent_states if by_name else {}
        for name, count in [*latents.items(), ("latent_states", usual)]:
            if not (isinstance(count, Integral) and int(count) >= 2):
                raise ValueError(f"Latent node {show(name)} has {show(count)} states. Give a whole number, at least 2.")
        states, tables = dict[Any, tuple[Any, ...]](), dict[Any, Floats]()
        for cpd in getattr(structure, "cpds", ()):
            tables[cpd.variable] = _table(cpd, parents[cpd.variable], states)
        return cls(parents, states, tables, latents, usual if is_graph else None)

    def with_levels(self, hierarchy: Hierarchy | None) -> "Declaration":
        """Make each node that is named after a level of the `hierarchy` a deterministic child of the class."""
        if hierarchy is None or not self.parents.keys() & hierarchy.levels:
            return self
        parents, states, tables = {CLASS_NODE: ()} | self.parents, dict(self.states), dict(self.tables)
        classes = hierarchy.classes.tolist()
        for level, names, table in hierarchy.tables():
            if level not in parents:
                continue
            if level in tables or not parents[level] or not set(parents[level]) <= {CLASS_NODE, *hierarchy.levels}:
                raise ValueError(
                    f"Node {show(level)} is a level of the hierarchy, so the class settles it. Give it 'label' as its "
                    "only parent and no table, or rename it."
                )
            table = in_order(
                table, 0, classes, states.setdefault(CLASS_NODE, tuple(classes)), "The hierarchy", CLASS_NODE
            )
            tables[level] = in_order(table, 1, names, states.setdefault(level, tuple(names)), "The hierarchy", level)
            parents[level] = (CLASS_NODE,)
        return replace(self, parents=parents, states=states, tables=tables)


def _table(cpd: Any, parents: tuple[Any, ...], states: dict[Any, tuple[Any, ...]]) -> Floats:
    """Return a CPD's values with the axes of the `parents`, and note the `states` that it names."""
    name = show(cpd.variable)
    if not hasattr(cpd, "state_names"):
        raise ValueError(f"Node {name} has a {type(cpd).__name__}. A structure takes only a TabularCPD.")
    if set(cpd.variables[1:]) != set(parents):
        raise ValueError(
            f"Node {name} has the parents [{listing(parents)}], but its table is given "
            f"[{listing(cpd.variables[1:])}]. Make the table's evidence match the edges."
        )
    nodes = [*parents, cpd.variable]
    values = np.array(cpd.values.tolist(), dtype=float).transpose([cpd.variables.index(node) for node in nodes])
    for axis, node in enumerate(nodes):
        own = [state.item() if isinstance(state, np.generic) else state for state in cpd.state_names[node]]
        values = in_order(values, axis, own, states.setdefault(node, tuple(own)), f"The table of {name}", node)
    totals = values.sum(axis=-1, keepdims=True)
    if not ((values >= 0).all() and np.allclose(totals, 1, atol=SUM_TOLERANCE)):
        raise ValueError(
            f"The table of node {name} is not a distribution. Each column must be non-negative and sum to 1."
        )
    return np.ascontiguousarray(values / totals)


def require_states(given: Sequence[Any], actual: Sequence[Any], subject: str, node: Any) -> None:
    """Raise an error unless the states that `subject` gives a node are its `actual` states, in any order."""
    if set(given) != set(actual):
        raise ValueError(
            f"{subject} gives {show(node)} the states {listing(given, 20)}, but it has {listing(actual, 20)}. "
            "Make the table's state_names the same."
        )


def in_order(table: Floats, axis: int, given: Sequence[Any], wanted: Sequence[Any], subject: str, node: Any) -> Floats:
    """Bring one axis of a table from the `given` order of a node's states to the `wanted` one."""
    require_states(given, wanted, subject, node)
    return table.take([list(given).index(state) for state in wanted], axis)
