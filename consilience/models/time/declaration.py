"""A fusion's chain, declared in pgmpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from consilience.core.numerics import Floats
from consilience.inference import exchange
from consilience.inference.network import Network, Scope
from consilience.models.model import CLASS_NODE
from consilience.models.time.chain import CONDITIONS, Chain


def unrolled(chain: Chain, classes: Sequence[Any], links: Sequence[float], sources: Sequence[str] = ()) -> Any:
    """Return the pgmpy network of a recording, with one row for each of the `links` to the row before.

    Row t has the class node `label[t]`. Each of the `sources` has a health node, `<source>_health[t]`, and a leaf
    `<source>[t]`, which equals the class while the source works and otherwise names its condition.
    """
    names = list[str]()
    states = list[tuple[Any, ...]]()
    parents = list[Scope]()
    tables = list[Floats]()

    def add(name: str, values: Sequence[Any], above: Sequence[str], table: Floats) -> None:
        parents.append(tuple(map(names.index, above)))
        names.append(name)
        states.append(tuple(values))
        tables.append(table)

    def add_link(name: str, row: int, values: Sequence[Any], prior: Floats, transitions: Floats, link: float) -> None:
        table = link * transitions + (1 - link) * prior if row else prior
        add(f"{name}[{row}]", values, [f"{name}[{row - 1}]"] if row else [], table)

    emission = np.zeros((len(classes), 3, len(classes) + 2))
    emission[:, 0, :-2] = np.eye(len(classes))
    emission[:, 1, -2] = 1
    emission[:, 2, -1] = 1
    for row, link in enumerate(links):
        add_link(CLASS_NODE, row, classes, chain.prior, chain.transitions, link)
        for source in sources:
            add_link(f"{source}_health", row, CONDITIONS, chain.health_prior, chain.health_transitions, 1)
            above = [f"{CLASS_NODE}[{row}]", f"{source}_health[{row}]"]
            add(f"{source}[{row}]", [*classes, "(unrelated)", "(frozen)"], above, emission)
    return exchange.to_pgmpy(Network(tuple(names), tuple(states), tuple(parents), tuple(tables)))
