"""Sensitivity analysis: halve and double each modelling constant, and rerun the quick cases that read it."""

import dis
import inspect
import os
import re
import sys
import warnings
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Final, NamedTuple
from unittest.mock import patch

import numpy as np
from quick_cases import cases
from reporting import table, with_kernels

import consilience.models

MODELS = Path(consilience.models.__file__).parent
SMALLEST_CHANGE = 0.0005


class Constant(NamedTuple):
    """A name that is marked `Final`. `users` names the module that defines it, and those that import it."""

    module: str
    name: str
    value: object
    users: tuple[str, ...]


def modelling_constants():
    """Find the constants of `consilience.models`. Two modules may each define a constant of the same name."""
    sources = {
        ".".join(path.relative_to(MODELS.parents[1]).with_suffix("").parts): path.read_text(encoding="utf-8")
        for path in sorted(MODELS.rglob("*.py"))
    }
    for home, source in sources.items():
        for name in re.findall(r"^(\w+): Final\b", source, re.MULTILINE):
            value = getattr(import_module(home), name)
            # Every user is imported now, or else a lazy import could copy a scaled value and keep it.
            mentions = [import_module(module) for module, text in sources.items() if re.search(rf"\b{name}\b", text)]
            importers = [
                module.__name__
                for module in mentions
                if vars(module).get(name) is value and inspect.get_annotations(module).get(name) is not Final
            ]
            yield Constant(home, name, value, (home, *importers))


def traced(run, names):
    """Return the result of `run`, and the (module, name) of each global that an executed line reads.

    Only functions that mention one of the `names` are followed. The cases are deterministic, so a case that never
    reads a constant cannot depend on it.
    """
    executed = set()

    def on_line(frame, event, argument):
        executed.add((frame.f_globals.get("__name__"), frame.f_code, frame.f_lineno))
        return on_line

    sys.settrace(lambda frame, event, argument: None if names.isdisjoint(frame.f_code.co_names) else on_line)
    try:
        result = np.array(run())
    finally:
        sys.settrace(None)
    return result, {
        (module, instruction.argval)
        for module, code in {line[:2] for line in executed}
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL" and (module, code, instruction.positions.lineno) in executed
    }


def scaled(value, factor):
    """Scale a number, or its odds if it lies between 0.5 and 1. A grid of candidates stays within its range."""
    if isinstance(value, tuple):
        parts, limit = tuple(scaled(part, factor) for part in value), max(map(abs, value))
        return parts if len(value) == 2 else tuple(max(min(part, limit), -limit) for part in parts)
    if isinstance(value, int):
        return max(round(value * factor), 1)
    size = abs(value)
    return value * factor / (size * factor + 1 - size) if 0.5 <= size < 1 else value * factor


def largest_change(constant, factor, readers, usual):
    """Describe the largest change to any metric of the cases in `readers`, when the constant is scaled."""
    changes = []
    with ExitStack() as stack:
        for module in constant.users:
            stack.enter_context(patch.object(sys.modules[module], constant.name, scaled(constant.value, factor)))
        for case, run in readers.items():
            try:
                changes += [(change, case) for change in np.asarray_chkfinite(run() - usual[case])]
            except Exception as error:  # noqa: BLE001 (a scaled value may be invalid, and the table should say so)
                return f"{type(error).__name__} ({case})"
    change, case = max(changes, key=lambda pair: abs(pair[0]))
    return f"{change:+.3f} ({case})" if abs(change) >= SMALLEST_CHANGE else "None"


def tables(data):
    warnings.simplefilter("ignore", RuntimeWarning)
    # The trace follows only this thread.
    os.environ["NUMBA_NUM_THREADS"] = "1"
    constants, quick = list(modelling_constants()), cases(data)
    names = {constant.name for constant in constants}
    usual, reads, rows = {}, {}, {}
    # Kernels and NumPy round differently, so all runs must use the same one.
    with with_kernels():
        for case, run in quick.items():
            usual[case], reads[case] = traced(run, names)
        for constant in constants:
            uses = {(module, constant.name) for module in constant.users}
            readers = {case: run for case, run in quick.items() if uses & reads[case]}
            module = constant.module.removeprefix("consilience.models.")
            rows[f"`{module}`", f"`{constant.name}`"] = {"Value": str(constant.value)} | {
                header: largest_change(constant, factor, readers, usual) if readers else "Not read"
                for header, factor in [("Halved", 0.5), ("Doubled", 2)]
            }
            print(f"Constant {len(rows)} of {len(constants)}: {constant.name}", file=sys.stderr)
    yield "constants", table(rows, "Module", "Constant")
