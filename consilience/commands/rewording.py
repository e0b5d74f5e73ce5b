"""Translate the library's messages, which name Python arguments and classes, into the command line's options."""

import re

#: Each pattern in a library message, and what replaces it. A test checks that the library still contains every one.
PHRASES = {
    r"The fusion requires y to be passed, but the target y is None": "There is no --target,",
    r"Use the fusion that adapt\(X\) returns": "Use --adapt to adapt the model to these rows",
    r"(?<=that )to_label\b": "--to-label",
    r"\bclasses=(?:\[[^\]]*\]|\.\.\.)?": "--classes",
    r"make it a missing value": "list it with --missing",
    r"Scores\(positive=\.\.\.\)": "--kind NAME=scores:CLASS",
    r"Scores\(kind='logit'\)": "--kind NAME=logits",
    r"\b(Category|Measurement|Features|Scores)\((?:classifier)?\)": r"--kind NAME=\1",
}
_ARGUMENTS = {"y": "The target", "groups": "The column of --group", "sample_weight": "The column of --weight"}


def reworded(message: object) -> str:
    """Return a message on one line, in terms of the command line's options.

    >>> reworded("Argument 'y' holds one class only. List all the classes with classes=.")
    'The target holds one class only. List all the classes with --classes.'
    """
    text = " ".join(str(message).split())
    for argument, column in _ARGUMENTS.items():
        text = text.replace(f"Argument {argument!r}", column)
    for pattern, option in PHRASES.items():
        text = re.sub(pattern, option, text)
    return text
