"""The options --adapt, --to-label and --save of the command `predict`."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import consilience as cs
from consilience.commands.options import Adapting
from consilience.commands.over_time import concatenated
from consilience.commands.rewording import reworded
from consilience.core.files import protect
from consilience.core.numerics import Integers
from consilience.core.wording import counted
from consilience.models.fusion import Fusion
from consilience.tables.headers import require
from consilience.tables.layouts import Request
from consilience.tables.spelling import name_key
from consilience.tables.streaming import NewRows, read_new, read_new_labels


def require_consistent_options(options: Adapting, inputs: Sequence[Path], output: Path | None) -> None:
    if options.target and not (options.adapt or options.to_label):
        raise ValueError("In predict, --target goes with --adapt or --to-label. Add one, or leave --target out.")
    if options.save:
        if not options.adapt:
            raise ValueError("In predict, --save goes with --adapt. Add that, or leave --save out.")
        protect(inputs, options.save)
        if output and output.resolve() == options.save.resolve():
            raise ValueError(f"--save and --output are both {output}. Give each a file of its own.")


def adapted_to_table(
    fusion: Fusion, request: Request, carry: Sequence[str], options: Adapting
) -> tuple[Fusion, Iterator[NewRows]]:
    """Read the whole table, adapt the fusion to it, and mark the rows to label, as the `options` ask."""
    is_added = (
        options.target is not None and list(carry) != ["all"] and name_key(options.target) not in map(name_key, carry)
    )
    chunks = list(read_new(request, fusion, [*carry, str(options.target)] if is_added else carry))
    if not chunks:
        return fusion, iter(())
    rows = concatenated(chunks)
    labels = None
    if options.target and rows.carried is not None:
        header = require(rows.carried, options.target, str(request.paths[0]))
        labels = read_new_labels(rows.carried[header], request, fusion)
        rows = replace(rows, carried=rows.carried.drop(columns=header)) if is_added else rows
    # Predicting will warn of any bad readings, so they are not reported here too.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if options.to_label:
            ranks = _ranks(fusion, rows, labels, options.to_label)
            rows = replace(rows, to_label=ranks)
            request.journal.remark(
                f"The column to_label numbers {counted(int(ranks.max()), 'row')} to label. Put the true classes "
                "in a column of the input table, and run predict again with --adapt --target COLUMN."
            )
        if options.adapt:
            fusion = fusion.adapt(rows.X, labels)
    if options.adapt:
        given = "" if labels is None else f"Read {counted(labels.count(), 'label')}. "
        request.journal.remark(given + reworded(fusion.adaptation_))
    if options.save:
        cs.save(fusion, options.save)
        request.journal.remark(f"Saved the adapted model as {options.save}.")
    return fusion, iter([rows])


def _ranks(fusion: Fusion, rows: NewRows, labels: pd.Series | None, count: int) -> Integers:
    """Rank the most useful unlabelled rows, from 1. All other rows get 0."""
    batch = fusion.model_.read(rows.X)
    unlabelled = np.arange(batch.rows) if labels is None else np.flatnonzero(labels.isna())
    chosen = unlabelled[fusion.to_label(batch.take(unlabelled), count)] if len(unlabelled) else unlabelled
    ranks = np.zeros(batch.rows, dtype=np.int64)
    ranks[chosen] = 1 + np.arange(len(chosen))
    return ranks
