"""Answers as a table that a spreadsheet can open safely."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
from pyarrow import compute, csv

from consilience.core.numerics import Array
from consilience.models.fusion import Fusion


def answers(fusion: Fusion, X: Any, ids: pd.Series | None, first_row: int, ranks: int | None) -> xr.Dataset:
    """Return the result by id, or else by row from 0, with the suspect source and the best few labels."""
    result = fusion.infer(X)
    result["suspect"] = "sample", np.array([name or "" for name in fusion.suspect(result).to_numpy()], dtype=str)
    if ranks is not None:
        top = fusion.top(X, ranks)
        result = result.assign(top_label=top["label"].variable, top_probability=top["probability"].variable)
        result = result.assign_coords(rank=top["rank"])
    samples = first_row + np.arange(result.sizes["sample"]) if ids is None else ids.to_numpy(object)
    return result.assign_coords(sample=samples).assign_attrs({} if ids is None else {"id": str(ids.name)})


def with_votes(result: xr.Dataset, fusion: Fusion, X: Any) -> xr.Dataset:
    """Add the class that each source favours by itself, and the probability that it gives it."""
    own = fusion.source_probabilities(X).to_numpy()
    votes = np.where(np.isnan(own[..., 0]), "", fusion.classes_.astype(str)[own.argmax(axis=2)])
    return result.assign(vote=(("sample", "source"), votes), vote_probability=(("sample", "source"), own.max(axis=2)))


def write_csv(parts: Iterable[xr.Dataset], file: BinaryIO) -> None:
    for number, result in enumerate(parts):
        columns: dict[str, Any] = {
            "decision": _inert(result["decision"].to_numpy()),
            "probability": result["probability"].to_numpy().max(axis=1).round(6),
            "conflict": result["conflict"].to_numpy().round(6),
            "sources": result["present"].to_numpy().sum(axis=1),
            "suspect": _inert(result["suspect"].to_numpy()),
        }
        for rank in result.indexes.get("rank", ()):
            columns[f"label_{rank}"] = _inert(result["top_label"].sel(rank=rank).to_numpy())
            columns[f"probability_{rank}"] = result["top_probability"].sel(rank=rank).to_numpy().round(6)
        for source in result.indexes["source"] if "vote" in result else ():
            header = _inert(np.array([f"{source}_says"]))[0].as_py()
            columns[header] = _inert(result["vote"].sel(source=source).to_numpy())
            columns[f"{header}_probability"] = result["vote_probability"].sel(source=source).to_numpy().round(6)
        if "problem" in result:
            # Without any image, the decision would be only the most common class.
            unread = columns["sources"] == 0
            for header in columns.keys() - {"sources"}:
                columns[header] = compute.if_else(unread, None, pa.array(columns[header], from_pandas=True))
            columns["problem"] = _inert(result["problem"].to_numpy())
        if "id" in result.attrs:
            header = "id" if result.attrs["id"] in columns else _inert(np.array([result.attrs["id"]]))[0].as_py()
            columns = {header: _inert(result["sample"].to_numpy())} | columns
        csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=number == 0))


def _inert(values: Array) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula. A plain number needs none."""
    if values.dtype.kind in "fiu":
        return pa.array(values)
    text = pd.Series(values).astype("string[pyarrow]")
    formula = (text.str.match(r"\s*[=+\-@]|[\t\r]") & ~text.str.fullmatch(r"[+-]?\d+(?:\.\d+)?")).fillna(False)
    return pa.array(text.mask(formula, "'" + text))
