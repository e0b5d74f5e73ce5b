"""Plot a recording: its class over time, and a band for each source's health."""

from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.colors import to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from consilience.core.aliases import Targets
from consilience.core.numerics import Floats
from consilience.experiments.plots import styled

_CONDITIONS = {"sound": "#dfe5e2", "unrelated": "#d55e00", "frozen": "#0050a0", "missing": "#ffffff"}
# The plot shows at most this many items of each kind, and keeps the most important ones.
_MOST_COLUMNS, _MOST_SOURCES, _MOST_CLASSES = 1500, 16, 20
# This is roughly the prior probability that a source has failed. Up to it, the source is drawn as working.
_PRIOR_FAILURE = 0.15


@styled
def timeline(result: xr.Dataset, y: "Targets | None" = None, *, title: str = "") -> Figure:
    """Plot the decisions and each source's health along a recording.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `infer(..., sequences=...)`. Its rows are drawn from left to right.
    y : array, shape (rows,), optional
        The true classes, which are drawn above the decisions.
    title : str, default ""
        The title.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if "health" not in result or not result.sizes["sample"]:
        raise ValueError("A timeline needs some rows that were fused over time. Call infer with sequences.")
    rows, labels = result.sizes["sample"], result.indexes["label"].astype(object)
    bands = {"decision": result["decision"].to_numpy()}
    if y is not None:
        truth = np.asarray(y)
        if len(truth) != rows:
            raise ValueError(f"y has {len(truth)} rows, but the result has {rows}. Give one label for each row.")
        bands = {"truth": truth} | bands
    codes = np.array([labels.get_indexer(pd.Index(band, dtype=object)) for band in bands.values()])
    starts = np.unique(np.arange(_MOST_COLUMNS) * rows // _MOST_COLUMNS)
    counts = np.bincount(codes[codes >= 0], minlength=len(labels))
    named = np.sort(np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MOST_CLASSES)])
    # Classes that the legend omits are grey. The last colour, white, is for rows without a label.
    palette, own = np.full((len(labels) + 1, 3), 0.6), _class_colours()
    palette[named] = own[named] if len(labels) <= _MOST_CLASSES else own[: len(named)]
    palette[-1] = 1
    shown = np.sort(np.argsort(-result["fault"].sum("sample").to_numpy(), kind="stable")[:_MOST_SOURCES])
    health = _health_colours(result.isel(source=shown), starts)

    figure = Figure((9, 1.5 + 0.3 * (len(bands) + len(shown)) + 0.22 * (len(named) // 5)), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[len(bands), len(shown)])
    _bands(above, palette[codes[:, starts]], list(bands), rows)
    _bands(below, health, result.indexes["source"][shown], rows)
    below.set_xlabel("Row")
    above.tick_params(bottom=False)
    keys = {str(labels[at])[:24]: palette[at] for at in named}
    _key(figure, keys, "outside upper center", title[:80])
    _key(figure, _CONDITIONS, "outside lower center")
    return figure


def _class_colours() -> Floats:
    """Return the class palette, starting with the colours least like those of the health states."""
    colours = to_rgba_array([mpl.colormaps["tab20"](at) for at in range(20)])[:, :3]
    return np.asarray(colours[[4, 8, 16, 18, 12, 10, 6, 5, 9, 17, 19, 13, 11, 7, 3, 1, 14, 2, 0, 15]])


def _health_colours(result: xr.Dataset, starts: Any) -> Floats:
    """Blend the colours of the health states. A column that covers many rows shows their worst failure."""
    present = result["present"].to_numpy()
    failed = np.maximum.reduceat(result["health"].to_numpy()[..., 1:] * present[..., None], starts)
    total = failed.sum(axis=2, keepdims=True)
    failed *= np.clip((total - _PRIOR_FAILURE) / (1 - _PRIOR_FAILURE), 0, 1) / np.maximum(total, _PRIOR_FAILURE)
    sound, *others, missing = (np.array(to_rgb(colour)) for colour in _CONDITIONS.values())
    colours = sound + failed @ (np.array(others) - sound)
    return np.where(np.logical_or.reduceat(present, starts)[..., None], colours.clip(0, 1), missing).swapaxes(0, 1)


def _bands(ax: Any, colours: Floats, names: Any, rows: int) -> None:
    ax.imshow(colours, aspect="auto", interpolation="nearest", extent=(0, rows, len(names) - 0.5, -0.5))
    ax.hlines(np.arange(1, len(names)) - 0.5, 0, rows, color="white", linewidth=3)
    ax.set_yticks(range(len(names)), [str(name)[:24] for name in names])
    ax.tick_params(left=False)
    ax.spines[:].set_visible(False)


def _key(figure: Figure, colours: dict[str, Any], where: Any, title: str = "") -> None:
    patches = [Patch(facecolor=colour, edgecolor="#999999", linewidth=0.5) for colour in colours.values()]
    # A legend leaves out any label that starts with an underscore.
    figure.legend(patches, [f" {name}" for name in colours], loc=where, ncols=5, frameon=False, title=title or None)
