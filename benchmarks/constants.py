"""Halve and double each modelling constant on the quick cases, to show which of them matter."""

import pkgutil
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Final
from unittest.mock import patch

import numpy as np
from quick_cases import cases
from reporting import table

import consilience as cs


def modelling_constants():
    """Return the value of each name in `models` that is marked `Final`."""
    import consilience.models

    cs.BayesFusion, cs.BeliefFusion  # noqa: B018 (this imports all that learns)
    names = [module.name for module in pkgutil.walk_packages(consilience.models.__path__, "consilience.models.")]
    modules = [vars(sys.modules[name]) for name in names if name in sys.modules]
    return {
        name: module[name]
        for module in modules
        for name, annotation in module.get("__annotations__", {}).items()
        if annotation is Final
    }


def scaled(value, factor):
    """Scale a number, or the odds of a share of a half or more. A grid of candidates is scaled up to its end."""
    if isinstance(value, tuple):
        parts = tuple(scaled(part, factor) for part in value)
        return parts if len(value) == 2 else tuple(min(part, value[-1]) for part in parts)
    if isinstance(value, int):
        return max(round(value * factor), 1)
    return value * factor / (value * factor + 1 - value) if 0.5 <= value < 1 else value * factor


def changed(name, value, factor):
    """Return a context in which every module that has imported the constant sees it scaled."""
    stack = ExitStack()
    for module in list(sys.modules.values()):
        if module.__name__.startswith("consilience.models") and vars(module).get(name) is value:
            stack.enter_context(patch.object(module, name, scaled(value, factor)))
    return stack


def tables(data):
    warnings.simplefilter("ignore")
    quick = cases(data)
    usual = {case: np.array(run()) for case, run in quick.items()}
    rows = {}
    for name, value in modelling_constants().items():
        rows[f"`{name}`"] = cells = {"Value": str(value)}
        for header, factor in [("Halved", 0.5), ("Doubled", 2)]:
            with changed(name, value, factor):
                changes = {case: run() - usual[case] for case, run in quick.items()}
            case = max(changes, key=lambda case: np.abs(changes[case]).max())
            largest = max(changes[case], key=abs)
            cells[header] = f"{largest:+.3f} ({case})" if abs(largest) >= 0.0005 else "None"
    return {"constants": table(rows, "Constant")}


if __name__ == "__main__":
    print(tables(Path(sys.argv[1]))["constants"].to_string())
