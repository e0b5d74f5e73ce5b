"""Draw a compiled graph as a diagram of blocks."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from consilience.inference.clique_tree import Clique, Diverter, Terminal, blocks_of, build_tree
from consilience.inference.network import Network

_STYLES = {
    "source": {"boxstyle": "round", "facecolor": "#cfe8cf"},
    "SISO": {"boxstyle": "square", "facecolor": "#cfe0f5"},
    "diverter": {"boxstyle": "round4", "facecolor": "#fbe6b8"},
    "open end": {"boxstyle": "square", "facecolor": "white", "edgecolor": "none"},
}


def draw(network: Network, ax: Any = None) -> Any:
    """Draw the junction tree from left to right. In a network with loops, one block may hold several tables."""
    root = build_tree(network, range(len(network.names)))
    depth: dict[Any, int] = {root: -1}
    for block in blocks_of(root):
        depth |= dict.fromkeys(() if isinstance(block, Terminal) else block.children, depth[block] + 1)
    height: dict[Any, float] = {}
    pending: list[Any] = [root]
    while pending:
        block = pending.pop()
        if getattr(block, "children", None):
            pending.extend(reversed(block.children))
        else:
            height[block] = -len(height)
    if ax is None:
        ax = plt.subplots(figsize=(1.7 * max(depth.values()) + 4, 0.5 * len(height) + 1.2), layout="constrained")[1]

    def put(x: float, y: float, kind: str, text: str) -> None:
        ax.text(x, y, text, bbox=_STYLES[kind], gid=kind, ha="center", va="center", fontsize=8, parse_math=False)

    for block in reversed(blocks_of(root)[1:]):
        children = [] if isinstance(block, Terminal) else block.children
        x, y = depth[block], height.setdefault(block, sum(height[child] for child in children) / max(len(children), 1))
        for child in children:
            ax.plot([x, x + 0.5, x + 0.5, x + 1], [y, y, height[child], height[child]], color="0.5", linewidth=1)
        if isinstance(block, Diverter):
            put(x, y, "diverter", "= " + "\n".join(str(network.names[node]) for node in block.scope))
        elif isinstance(block, Clique):
            tables = "\n".join(_table(network, node) for node in block.tables)
            put(x, y, "SISO" if len(block.scope) > 1 else "source", tables or "sum")
        elif block.node in network.leaves:
            ax.plot([x, x + 1], [y, y], color="0.5", linewidth=1)
            put(x, y, "SISO" if block.scope else "source", _table(network, block.node))
            put(x + 1, y, "open end", str(network.names[block.node]))
        else:
            put(x, y, "open end", str(network.names[block.node]))
    colours = {kind: style["facecolor"] for kind, style in _STYLES.items() if kind != "open end"}
    handles = [Patch(facecolor=colour, edgecolor="black") for colour in colours.values()]
    ax.legend(handles, colours, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=8)
    ax.set(xlim=(-0.6, max(depth.values()) + 1.6), ylim=(min(height.values()) - 0.6, 0.6))
    ax.set_axis_off()
    return ax


def _table(network: Network, node: int) -> str:
    given = ", ".join(str(network.names[parent]) for parent in network.parents[node])
    return f"P({network.names[node]} | {given})" if given else f"P({network.names[node]})"
