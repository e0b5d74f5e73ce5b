"""The report's finding and section on the sources' prices."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.experiments import plots
from consilience.experiments.reporting.page import PERCENT, Chart, Section, Table
from consilience.models.fusion import Fusion

# The finding gives the price at which a plan comes this close to its best accuracy.
_NEARLY = 0.003


def spending(fusion: Fusion, prices: Any) -> tuple[str, Section]:
    """Return a finding and a section on the plans that a fitted fusion could follow."""
    plan = fusion.plan(prices, budget=0)
    curve = plan.curve()
    frame = pd.DataFrame({"mean price": curve["spent"], "accuracy": curve["accuracy"]})
    section = Section(
        "Asking only the sources that are worth their price",
        "A plan asks one source at a time, and stops where more would not repay its price. Each point is one budget, "
        "on held-out rows of the last fold's model. In Python, fusion.plan(prices, budget=...) makes the plan.",
        [Chart(plots.spending(curve), "Accuracy against the mean price of a row", wide=True)],
        [Table(name="spending", frame=frame, formats={"mean price": "{:.3g}", "accuracy": PERCENT}, bar="accuracy")],
    )
    return _finding(curve, float(plan.prices.fees.sum())), section


def _finding(curve: xr.Dataset, whole: float) -> str:
    if not whole:
        return "No source has a price, so there is nothing to save."
    best = curve.isel(source=int(curve["accuracy_alone"].to_numpy().argmax()))
    price, needed = float(best["price"]), _price_of(curve, float(best["accuracy_alone"]))
    opening, name = "A plan", best["source"].item()
    if needed < price:
        opening += f" is as accurate as the best source, {name!r}, at {needed / price:.0%} of its price. It"
    nearly = _price_of(curve, float(curve["accuracy"].max()) - _NEARLY)
    share = f"{nearly / whole:.0%} of the price of all sources"
    return f"{opening} comes within {100 * _NEARLY:g} points of its best accuracy at {share}."


def _price_of(curve: xr.Dataset, accuracy: float) -> float:
    """Return the least mean price at which the curve reaches an accuracy."""
    reached, first = np.unique(np.maximum.accumulate(curve["accuracy"].to_numpy()), return_index=True)
    return float(np.interp(accuracy, reached, curve["spent"].to_numpy()[first], right=np.inf))
