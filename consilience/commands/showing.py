"""The command `show`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table

import consilience as cs
from consilience.core.wording import listing
from consilience.models.fusion import Fusion


def show(path: Path, trusted: Sequence[str], out: Console) -> None:
    loaded = load_trusting(path, trusted)
    if isinstance(loaded, Fusion):
        describe(loaded, out)
    else:
        out.print(repr(loaded))


def describe(fusion: Fusion, out: Console) -> None:
    rule = f" with the rule {fusion.rule_}" if isinstance(fusion, cs.BeliefFusion) else ""
    out.print(f"{type(fusion).__name__}{rule}, for {len(fusion.classes_)} classes: {listing(fusion.classes_)}")
    if fusion.reader_:
        detectors = [own["name"] for own in fusion.reader_.values() if isinstance(own, dict) and "name" in own]
        out.print(f"Images are read by {fusion.reader_['name']}" + f", with {', '.join(detectors)}" * bool(detectors))
    summary = fusion.summary().to_pandas()
    figures = (Column(name, justify="right") for name in summary.columns[1:])
    table = Table(Column("source", overflow="fold"), "kind", *figures, box=None, padding=(0, 1, 0, 0))
    for name, (kind, rows, *values) in summary.iterrows():
        table.add_row(str(name), kind, f"{rows:,}", *("" if np.isnan(value) else f"{value:.3f}" for value in values))
    out.print(table)


def load_trusting(path: Path, trusted: Sequence[str]) -> Any:
    if trusted:
        # The user's own classes are usually in a file beside their work.
        sys.path.append(str(Path.cwd()))
    return cs.load(path, trusted=trusted)
