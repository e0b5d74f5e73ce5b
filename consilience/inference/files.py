"""Read a network from a BIF, XMLBIF or UAI file.

pgmpy reads the first. Its XMLBIF reader fails on a property that is not `name = value`, and its UAI reader on exponents
and on the standard order of a table, so those two are read here.
"""

import gzip
import os
from collections.abc import Hashable
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from consilience.core.wording import listing, require_known, show
from consilience.inference.exchange import to_pgmpy
from consilience.inference.network import Network


class _Table(NamedTuple):
    """The `values` run through the node's states fastest, then through those of its last parent."""

    node: Hashable
    parents: list[Any]
    values: list[str]


_Declaration = tuple[dict[Any, tuple[Any, ...]], list[_Table]]


def read_network(path: str | os.PathLike[str]) -> Any:
    """Read a BIF, XMLBIF 0.3 or UAI file, gzipped or not, as a pgmpy network for `compile`.

    The format is told by the content. UAI has no names, so its nodes are "var_0", "var_1", ... and its states 0, 1, ...
    """
    content = Path(path).read_bytes()
    content = gzip.decompress(content) if Path(path).suffix.lower() == ".gz" else content
    start = content.removeprefix(b"\xef\xbb\xbf").lstrip()
    try:
        if start.startswith(b"<"):
            return to_pgmpy(_network(*_from_xml(start)))
        text = content.decode("utf-8-sig")
        words = [word for line in text.splitlines() for word in line.partition("#")[0].split()]
        if words and words[0].upper() in ("BAYES", "MARKOV"):
            return to_pgmpy(_network(*_from_uai(words)))
        return _from_bif(text)
    except (ValueError, ElementTree.ParseError) as error:
        raise ValueError(f"Cannot read the network in {path}: {error}") from error


def _from_bif(text: str) -> Any:
    from pgmpy.readwrite import BIFReader

    if "variable" not in text or "probability" not in text:
        raise ValueError("It is no BIF, XMLBIF or UAI file. pgmpy.readwrite has readers for other formats.")
    return BIFReader(string=text).get_model()


def _from_xml(content: bytes) -> _Declaration:
    root = ElementTree.fromstring(content)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].upper()

    def texts(element: ElementTree.Element, tag: str) -> list[str]:
        return [(child.text or "").strip() for child in element.findall(tag)]

    variables, definitions = list(root.iter("VARIABLE")), list(root.iter("DEFINITION"))
    if not definitions:
        raise ValueError("It has no <DEFINITION> of a table, so it is not XMLBIF 0.3. Save it in that version.")
    states = {"".join(texts(variable, "NAME")): tuple(texts(variable, "OUTCOME")) for variable in variables}
    return states, [
        _Table("".join(texts(table, "FOR")), texts(table, "GIVEN"), " ".join(texts(table, "TABLE")).split())
        for table in definitions
    ]


def _from_uai(words: list[str]) -> _Declaration:
    if words[0].upper() != "BAYES":
        raise ValueError("It holds a Markov network. Only a Bayesian network can be compiled.")
    stream = iter(words[1:])

    def take(count: int) -> list[str]:
        taken = list(islice(stream, count))
        if len(taken) < count:
            raise ValueError("It ends before its last table does.")
        return taken

    def counted() -> list[str]:
        """Read a length, and then so many words."""
        return take(int(take(1)[0]))

    sizes = list(map(int, counted()))
    if max(sizes, default=0) > len(words):
        raise ValueError("It gives a node more states than it has probabilities.")
    families = [[f"var_{int(node)}" for node in counted()] for _ in range(int(take(1)[0]))]
    tables = [_Table(node, parents, counted()) for *parents, node in families]
    return {f"var_{node}": tuple(range(size)) for node, size in enumerate(sizes)}, tables


def _network(states: dict[Any, tuple[Any, ...]], given: list[_Table]) -> Network:
    require_known(
        {name for table in given for name in (table.node, *table.parents)}, states, noun="node", where="A table"
    )
    tables = {table.node: table for table in given}
    if len(given) != len(states) or len(tables) != len(states):
        odd = [name for name in states if sum(table.node == name for table in given) != 1]
        raise ValueError(f"Each node needs one table, which is not so for {listing(odd)}.")
    try:
        names = tuple(TopologicalSorter({name: tables[name].parents for name in states}).static_order())
    except CycleError as error:
        raise ValueError(f"Its edges make a cycle through {listing(error.args[1])}.") from None
    numbers, arrays = {name: node for node, name in enumerate(names)}, []
    for name, parents, values in map(tables.__getitem__, names):
        shape = [len(states[member]) for member in (*parents, name)]
        if len(values) != prod(shape):
            raise ValueError(f"The table of {show(name)} has {len(values):,} values, but needs {prod(shape):,}.")
        arrays.append(np.array(values, dtype=float).reshape(shape))
    all_parents = tuple(tuple(numbers[parent] for parent in tables[name].parents) for name in names)
    return Network(names, tuple(states[name] for name in names), all_parents, tuple(arrays))
