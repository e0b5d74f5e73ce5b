"""Read a network from a BIF, XMLBIF, UAI, NET or XDSL file.

pgmpy reads the last two. Its BIF reader depends on the layout of lines and misreads a `default` row, its XMLBIF reader
fails on a property that is not `name = value`, and its UAI reader on exponents and on the standard order of a table.
So those three are read here.
"""

import gzip
import re
from collections.abc import Callable, Hashable
from graphlib import CycleError, TopologicalSorter
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from consilience.core.aliases import FilePath
from consilience.core.wording import listing, require_known, show
from consilience.inference.exchange import to_pgmpy
from consilience.inference.network import Network

if TYPE_CHECKING:
    from pgmpy.models import DiscreteBayesianNetwork


class _Table(NamedTuple):
    """A table as it is read. In `values` the node's own state varies fastest, and then that of its last parent."""

    node: Hashable
    parents: list[Any]
    values: list[Any]


_Declaration = tuple[dict[Any, tuple[Any, ...]], list[_Table]]
# A `default` row lets a small file declare a huge table, so the size is limited.
_MOST_VALUES = 10**7


def read_network(path: FilePath) -> "DiscreteBayesianNetwork":
    """Read a discrete Bayesian network from a BIF, XMLBIF 0.3, UAI, Hugin NET or GeNIe XDSL file.

    Parameters
    ----------
    path : path
        The file. Its format is detected from its content, and a name that ends in `.gz` is decompressed.

    Returns
    -------
    pgmpy.models.DiscreteBayesianNetwork
        Ready for `compile`. UAI files have no names, so their nodes are "var_0", "var_1", ... and their states 0, 1,
        ...
    """
    content = Path(path).read_bytes()
    content = gzip.decompress(content) if Path(path).suffix.lower() == ".gz" else content
    try:
        return to_pgmpy(_network(*_declaration(content.removeprefix(b"\xef\xbb\xbf").lstrip())))
    except (ValueError, ElementTree.ParseError) as error:
        raise ValueError(f"Cannot read the network in {path}: {error}") from error


def _declaration(content: bytes) -> _Declaration:
    if content.startswith(b"<"):
        root = ElementTree.fromstring(content)
        return _from_xdsl(root) if root.tag == "smile" else _from_xml(root)
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = content.decode("cp1252")
    words = [word for line in text.splitlines() for word in line.partition("#")[0].split()]
    if words and words[0].upper() in ("BAYES", "MARKOV"):
        return _from_uai(words)
    if re.search(r"\bpotential\s*\(", text):
        return _from_net(*_without_quotes(text, r"%[^\n]*"))
    if re.search(r"\bprobability\s*\(", text):
        return _from_bif(*_without_quotes(text, r"//[^\n]*|/\*.*?\*/"))
    raise ValueError("It is not a BIF, XMLBIF, UAI, NET or XDSL file.")


def _without_quotes(text: str, comment: str) -> tuple[str, Callable[[str], str]]:
    """Remove the comments, and replace each quoted string by a placeholder. Also return the inverse mapping."""
    quoted: dict[str, str] = {}

    def replaced(match: re.Match[str]) -> str:
        if match[1] is None:
            return " "
        quoted[word := f"_quoted_{len(quoted)}"] = match[1]
        return f" {word} "

    return re.sub(rf'"((?:[^"\\]|\\.)*)"|{comment}', replaced, text, flags=re.DOTALL), lambda w: quoted.get(w, w)


def _from_bif(text: str, unquoted: Callable[[str], str]) -> _Declaration:
    def names(listed: str, *, single: bool = False) -> list[str]:
        """Split a list of names at its commas or, if it has none, at its spaces."""
        parts = listed.split(",") if "," in listed or single else listed.split()
        return [unquoted(part.strip()) for part in parts if part.strip()]

    text = re.sub(r"(?<=[{;])\s*property\s[^;]*(?=;)", "", text)
    variables = re.findall(r"\bvariable\s([^{}]+)\{[^{}]*\{([^{}]*)\}", text)
    states = {unquoted(name.strip()): tuple(names(listed)) for name, listed in variables}
    spellings, tables = {name.lower(): name for name in states} | {name: name for name in states}, []
    for family, body in re.findall(r"\bprobability\s*\(([^{}]*)\)\s*\{([^{}]*)\}", text):
        members = [name for part in family.split("|") for name in names(part, single=part.strip() in states)]
        node, *parents = (spellings.get(name, spellings.get(name.lower(), name)) for name in members or [""])
        require_known([node, *parents], states, noun="node", where="A table")
        if prod(len(states[name]) for name in (node, *parents)) > max(_MOST_VALUES, len(body)):
            raise ValueError(f"The table of {show(node)} would have more than {_MOST_VALUES:,} values.")
        rows = {
            word or tuple(names(given, single=len(parents) == 1)): values.replace(",", " ").split()
            for word, given, values in re.findall(r"(?:\b(table|default)|\(([^;]*)\))([^;()]*)(?:;|$)", body)
        }
        tables.append(
            _Table(node, parents, _bif_values(rows, node, [states[name] for name in parents], len(states[node])))
        )
    return states, tables


def _bif_values(rows: dict[Any, list[str]], node: str, parents: list[tuple[Any, ...]], width: int) -> list[str]:
    """Flatten a BIF table. In a `table` entry the node's state varies slowest, and `default` fills absent rows."""
    table, default = rows.pop("table", []), rows.pop("default", None)
    values, cases = [], list(product(*parents))
    for at, case in enumerate(cases):
        row = rows.pop(case, None) or table[at :: len(cases)] or default or []
        if len(row) != width:
            raise ValueError(
                f"The table of {show(node)} needs {width} values given ({listing(case)}), but has {len(row)}."
            )
        values += row
    if rows:
        raise ValueError(
            f"The table of {show(node)} has a row for {listing(rows)}, which are not states of its parents."
        )
    return values


def _from_net(text: str, unquoted: Callable[[str], str]) -> _Declaration:
    """Read NET by pgmpy, from text without comments or quoted spaces, both of which its reader mishandles."""
    from pgmpy.readwrite import NETReader

    try:
        reader = NETReader(string=text)
        states = {name: tuple(map(unquoted, own)) for name, own in reader.variable_states.items()}
        return states, _tables(reader.variable_parents, reader.variable_cpds)
    except LookupError:
        raise ValueError("Only discrete chance nodes are read, each with its states and its data.") from None


def _from_xdsl(root: ElementTree.Element) -> _Declaration:
    """Read XDSL by pgmpy, whose reader would silently skip nodes that are not plain tables, and fail on newlines."""
    from pgmpy.readwrite import XDSLReader

    if others := [node.get("id") for node in root.findall("nodes/*") if node.tag != "cpt"]:
        raise ValueError(f"Its nodes {listing(others)} are not plain tables. Make them general chance nodes.")
    for element in root.iter():
        element.text = " ".join((element.text or "").split())
    writer = next((element.get("app", "") for element in root.iter("genie")), "")
    for listed in root.iter("parents") if writer.startswith("aGrUM") else ():
        # In GeNIe's tables the last parent varies fastest, and in those of pyAgrum 3.3 the first.
        if len(parents := str(listed.text).split()) > 1 and not writer.startswith("aGrUM 3.3."):
            raise ValueError(f"{writer} may order a node's parents otherwise than GeNIe. Have it write BIF or NET.")
        listed.text = " ".join(reversed(parents))
    try:
        reader = XDSLReader(string=ElementTree.tostring(root))
    except (AttributeError, KeyError):
        raise ValueError("It lacks its nodes, or an id, or some node's probabilities.") from None
    states = {name: tuple(own) for name, own in reader.variable_states.items()}
    return states, _tables(reader.variable_parents, reader.variable_CPD)


def _tables(parents: dict[str, Any], by_state: dict[str, Any]) -> list[_Table]:
    return [_Table(node, list(parents[node]), np.transpose(own).ravel().tolist()) for node, own in by_state.items()]


def _from_xml(root: ElementTree.Element) -> _Declaration:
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
        """Read a count, and then that many words."""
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
        raise ValueError(f"Each node needs exactly one table, and these have none or several: {listing(odd)}.")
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
