"""The commands give the library's advice in terms of their own options."""

import ast
import re
from pathlib import Path

from command_line import refusal, votes

import consilience as cs
from consilience.commands.rewording import PHRASES


def test_every_reworded_phrase_is_in_a_message_of_the_library():
    texts = []
    for path in Path(cs.__file__).with_name("models").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert [phrase for phrase in PHRASES if not re.search(phrase, "\n".join(texts))] == []


def test_an_argument_is_named_as_its_column():
    votes(truth="yes")
    assert "The target holds one class only" in refusal("fit table.csv --target truth -o model.nc")
