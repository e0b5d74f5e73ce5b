"""Small pgmpy networks, random evidence for them, and answers by full enumeration."""

import numpy as np
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork


def declare(tables, states=None):
    """Build a network from {node: (parents, table)}; a table has the parents' axes and then the node's."""
    model = DiscreteBayesianNetwork()
    model.add_nodes_from(tables)
    names = {node: list(range(np.shape(table)[-1])) for node, (_, table) in tables.items()} | (states or {})
    for node, (parents, table) in tables.items():
        table = np.asarray(table, dtype=float)
        model.add_edges_from([(parent, node) for parent in parents])
        values = table.reshape(-1, table.shape[-1]).T
        own = {name: names[name] for name in [node, *parents]}
        model.cpds.append(TabularCPD(node, len(values), values, parents or None, table.shape[:-1] or None, own))
    return model


def random_tables(rng, nodes=6, most_parents=1, most_states=4, zeros=0.0):
    sizes = rng.integers(1, most_states + 1, nodes)
    tables = {}
    for node in range(nodes):
        count = min(node, 1 if most_parents == 1 else rng.integers(most_parents + 1))
        parents = rng.choice(node, count, replace=False) if count else []
        table = rng.random([*sizes[parents], sizes[node]]) + 0.01
        table[(rng.random(table.shape) < zeros) & (table < table.max(axis=-1, keepdims=True))] = 0
        tables[f"n{node}"] = [f"n{parent}" for parent in parents], table / table.sum(axis=-1, keepdims=True)
    return tables


def random_evidence(rng, tables, rows):
    """Hard, soft or no evidence on each node, with gaps, and exponents of every form on the leaves."""
    inner = {parent for parents, _ in tables.values() for parent in parents}
    evidence, nu = {}, {}
    for position, (node, (_, table)) in enumerate(tables.items()):
        kind = rng.integers(2 if position == len(tables) - 1 else 3)
        if kind < 2:
            size = table.shape[-1]
            evidence[node] = 3 * rng.random((rows, size)) if kind else rng.integers(size, size=rows).astype(float)
            evidence[node][rng.random(rows) < 0.3] = np.nan
        if node not in inner and rng.random() < 0.8:
            nu[node] = rng.choice([0, 1e-7, 0.4, 1, 2.5], size=rows if rng.random() < 0.5 else None)
    return evidence, nu


def enumerate_joint(tables, evidence, nu, row, *, ignoring=None, untempered=None):
    """The unnormalised table over all nodes, multiplied out in full."""
    axes = {node: axis for axis, node in enumerate(tables)}
    operands = []
    for node, (parents, table) in tables.items():
        operands += [table, [axes[name] for name in [*parents, node]]]
        if node not in evidence or node == ignoring or np.isnan(evidence[node][row]).all():
            continue
        given = evidence[node][row]
        vector = given if np.ndim(given) else np.eye(table.shape[-1])[int(given)]
        if node in nu and node != untempered:
            exponent = nu[node][row] if np.ndim(nu[node]) else nu[node]
            operands += [(table @ vector) ** exponent, [axes[parent] for parent in parents]]
        else:
            operands += [vector, [axes[node]]]
    return np.einsum(*operands, list(axes.values()))
