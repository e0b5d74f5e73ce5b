"""The command `show`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from rich.table import Column, Table

import consilience as cs
from consilience.commands.raters import rater_tables
from consilience.commands.terminal import Terminal
from consilience.core.wording import counted, listing
from consilience.models.fusion import Fusion
from consilience.models.number import NumberFusion
from consilience.tables.answers import as_table

_SHOWN_ROWS = 20
MEANINGS = {
    "kind": "how its readings are modelled",
    "rows": "the training rows in which it has a reading",
    "accuracy": "its cross-validated accuracy as the only source, on the labelled rows",
    "auc": "the area under its ROC curve: 0.5 is chance, and 1 is perfect",
    "gain": "how much the log loss would rise without it: near 0 if it is useless, or if others repeat it",
    "nu": "the tempering exponent on its likelihood: below 1 if it is overconfident, or repeats others",
    "fault_rate": "the fraction of its readings that are unrelated to the class",
    "allowance": "the contamination rate: the assumed rate of future faults",
    "probability": "the posterior probability of the decision",
    "conflict": "how far the sources disagree, from 0 to 1",
    "sources": "how many had a usable reading",
    "suspect": "the source that the others contradict, if that was rare in training",
    "disagreeing": "every source that the others contradict, even if they often do",
    "problem": "why there is no answer, or what could not be read",
    "unfamiliar": "the sources whose reading is out of distribution, and was left out",
    "failed": "the sources that have frozen, or have long been unrelated to the others",
    "set": "the prediction set: the classes that cannot be ruled out at the requested coverage",
    "lower": "the lower end of the interval at the requested coverage",
}
_OF_A_NUMBER = MEANINGS | {
    "offset": "what it reads when the number is 0",
    "gain": "how much its reading rises when the number rises by 1",
    "noise": "the typical size of its error, in its own units",
    "overlap": "the fraction of its error that the others' errors explain",
    "weight": "its weight in the estimate, when all sources are present and working",
    "worth": "the relative rise in error without it: near 0 if it is useless, or if others repeat it",
    "fault_rate": "the fraction of its readings that are unrelated to the number",
}


def show(path: Path, trusted: Sequence[str], screen: Terminal) -> None:
    loaded = load_trusting(path, trusted)
    if isinstance(loaded, Fusion | NumberFusion):
        screen.say(*description(loaded, raters=True))
    elif isinstance(loaded, xr.Dataset):
        screen.say(*_result(loaded))
    elif isinstance(loaded, xr.DataArray):
        screen.say(*_result(loaded.to_dataset(name=loaded.name or "value")))
    else:
        screen.say(repr(loaded))


def description(fusion: Fusion | NumberFusion, *, raters: bool = False) -> list[Any]:
    """Describe a fusion. Its raters are described if `raters` is set, or if it has a crowd or no labels."""
    if isinstance(fusion, NumberFusion):
        summary = fusion.summary().to_dataframe().reset_index()
        basis = "their agreement. Without labels, it uses the typical source's units and cannot remove a shared bias"
        basis = counted(fusion.labelled_, "labelled row") if fusion.labelled_ else basis
        opening = f"NumberFusion of {counted(len(summary), 'source')}, learned from {basis}."
        return [opening, "", _table(summary, ".4g"), "", *_meanings(summary, _OF_A_NUMBER), ""]
    rule = f" with the rule {fusion.rule_}" if hasattr(fusion, "rule_") else ""
    parts: list[Any] = [
        f"{type(fusion).__name__}{rule}, for {len(fusion.classes_)} classes: {listing(fusion.classes_)}"
    ]
    if fusion.reader_ and "name" in fusion.reader_:
        records = [own for own in fusion.reader_.values() if isinstance(own, dict) and "name" in own]
        detectors = [own["file" if own["name"] == "Embedder" else "name"] for own in records]
        with_detectors = f", with {', '.join(detectors)}" if detectors else ""
        parts.append(f"Images are read by {fusion.reader_['name']}{with_detectors}")
    if (chain := fusion.model_.chain) is not None:
        use = f"the Markov chain has a weight of {chain.reliance:.0%}" if chain.reliance else "time showed no gain"
        parts.append(f"Fitted on recordings: {use}, and each source's health is tracked.")
    summary = fusion.summary().to_dataframe().reset_index()
    raters = raters or summary["accuracy"].isna().all() or (summary["kind"] == "Crowd").any()
    rated = [part if isinstance(part, str) else _table(part) for part in (rater_tables(fusion) if raters else [])]
    # Without labels, or after adapting, some columns are empty.
    summary = summary.dropna(axis=1, how="all")
    return [*parts, "", _table(summary), "", *_meanings(summary), "", *rated]


def _result(result: xr.Dataset) -> list[Any]:
    """Describe a saved result: an evaluation's findings, or the first rows of a table of answers."""
    commands = [line for step in result.attrs.get("commands", {}).items() for line in step]
    if "findings" in result.attrs and "score" not in result:
        return [*result.attrs["findings"], *commands]
    if "findings" in result.attrs:
        scores = result["score"].sel(condition="sound", metric=["accuracy", "f1_macro", "log_loss"])
        return [
            *result.attrs["findings"],
            *commands,
            "",
            _table(pd.DataFrame(scores.mean(["repeat", "fold"]).to_pandas()).reset_index()),
        ]
    is_number = {"estimate", "lower", "upper", "present"} <= set(result.data_vars)
    is_class = {"probability", "decision", "present", "conflict"} <= set(result.data_vars)
    if (is_number or is_class) and "sample" in result.dims:
        rows = result.sizes["sample"]
        first = result.isel(sample=slice(_SHOWN_ROWS)).assign_attrs(id=result.attrs.get("id", "sample"))
        chances = [f"p_{label}" for label in result.indexes.get("label", ())]
        frame = as_table(first).drop(columns=chances, errors="ignore")
        frame = frame.loc[:, frame.astype("string").fillna("").ne("").any()]
        meanings = _meanings(frame)
    elif len({variable.dims for variable in result.data_vars.values()}) == 1 and result.dims:
        frame = result.to_dataframe().reset_index()
        rows, meanings = len(frame), []
    else:
        return [repr(result)]
    shown = f"The first {_SHOWN_ROWS} of {rows:,} rows." if rows > _SHOWN_ROWS else f"All {rows} rows."
    return [_table(frame[:_SHOWN_ROWS], "" if is_number else ".3f"), shown, "", *meanings]


def _table(frame: pd.DataFrame, style: str = ".3f") -> Table:
    columns = [
        Column(str(name), justify="right" if cells.dtype.kind in "fiu" else "left", overflow="fold")
        for name, cells in frame.items()
    ]
    table = Table(*columns, box=None, padding=(0, 1, 0, 0))
    for row in frame.astype(object).to_numpy():
        table.add_row(*(_text_of(cell, style) for cell in row))
    return table


def _text_of(cell: Any, style: str) -> str:
    if pd.isna(cell):
        return ""
    return format(cell, style) if isinstance(cell, float) else str(cell)


def _meanings(frame: pd.DataFrame, meanings: dict[str, str] = MEANINGS) -> list[str]:
    return [f"{name}: {meanings[name]}" for name in frame.columns if name in meanings]


def load_trusting(path: Path, trusted: Sequence[str]) -> Any:
    if trusted:
        # The user's own classes are usually in a file beside their work.
        sys.path.append(str(Path.cwd()))
    return cs.load(path, trusted=trusted)
