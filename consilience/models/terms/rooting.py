"""Make the class a root of a network by arc reversal (Shachter 1986), which preserves the joint distribution."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from consilience.inference.network import Network


def rooted(network: Network, name: Hashable) -> Network:
    """Return an equivalent network whose first node is the one with this `name`."""
    root = network.numbers[name]
    parents, tables = list(network.parents), list(network.tables)
    while parents[root]:
        # No other path leads from the last parent to the root, so reversing its edge creates no cycle.
        last = max(parents[root])
        shared = tuple(sorted({*parents[root], *parents[last]} - {last}))
        axes = {node: axis for axis, node in enumerate((*shared, root, last))}
        operands: list[Any] = [
            part
            for node in (root, last)
            for part in (tables[node], [axes[member] for member in (*parents[node], node)])
        ]
        joint = np.einsum(*operands, list(range(len(axes))))
        tables[root] = joint.sum(axis=-1)
        possible = tables[root][..., None] > 0
        tables[last] = np.divide(
            joint, tables[root][..., None], out=np.full_like(joint, 1 / joint.shape[-1]), where=possible
        )
        parents[root], parents[last] = shared, (*shared, root)
    order = [root, *(node for node in range(len(parents)) if node != root)]
    return Network(
        tuple(network.names[node] for node in order),
        tuple(network.states[node] for node in order),
        tuple(tuple(map(order.index, parents[node])) for node in order),
        tuple(tables[node] for node in order),
    )
