"""The command `evaluate`."""

import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from consilience.commands import numbers, training
from consilience.commands.declarations import request_of
from consilience.commands.options import Images, Learning, Reading
from consilience.commands.pictures import drawing
from consilience.commands.terminal import Terminal
from consilience.core.files import protect
from consilience.core.wording import listing
from consilience.experiments import number_report, rater_report, report
from consilience.experiments.validation import default_models
from consilience.models.number import NumberFusion
from consilience.tables.formats import name_of
from consilience.tables.prices import read_prices
from consilience.tables.reading import TrainingTable

_ENGINES: dict[str, Any] = {"BayesFusion": "bayes", "BeliefFusion": "belief"}
_MOST_COUNTED_ROWS = 1_000_000


def evaluate(
    reading: Reading, plan: Learning, images: Images, folder: Path, folds: int, prices: Path | None, screen: Terminal
) -> None:
    if isinstance(training.chosen_fusion(plan), NumberFusion):
        numbers.require_suitable(request_of(reading), plan, images, prices=prices)
        return _evaluate_numbers(reading, plan, folder, folds, screen)
    timed = bool(reading.sequence or reading.time)
    if timed and (plan.weight or plan.target is None):
        raise ValueError("To evaluate with --sequence or --time, give --target, and leave out --weight.")
    if plan.hierarchy and plan.target is None:
        raise ValueError("To evaluate with --hierarchy, give --target.")
    if prices and plan.target is None and not images.read:
        raise ValueError("A plan is learned from labels, so --prices needs --target.")
    folder.mkdir(parents=True, exist_ok=True)
    if plan.target is None and not images.read:
        return _evaluate_raters(reading, plan, images, folder, screen)
    request = request_of(reading)
    with drawing(images.pictures, screen.progress) as sketches:
        outputs = [folder / name for name in report.OUTPUTS]
        for output in outputs:
            protect(filter(None, [prices]), output)
        table, fusion = training.read(request, plan, images, outputs, screen.progress, sketches)
    screen.say(*training.reading_summary(table, request))
    table, sources = _expand_weights(table), dict(fusion.sources or {})
    own = {"your model" if plan.model else "published": fusion} if plan.model or plan.preset else {}
    engine = "bayes" if timed else plan.engine
    models = own | {name: model for name, model in default_models().items() if engine in (None, _ENGINES[name])}
    # With --model, the other fusions use its declared sources. No options express those, so they get no command.
    plans = {} if plan.model else {name: replace(plan, engine=_ENGINES[name], preset=None) for name in _ENGINES}
    plans |= dict.fromkeys(own, plan)
    commands = {name: _command("fit", reading, each, replace(images, pictures=None)) for name, each in plans.items()}
    screen.warned_rows = "omitted"
    with screen.steps("Evaluating") as progress:
        result = report.evaluate(
            table.X,
            table.y,
            folder,
            models=models,
            sources=sources,
            classes=table.classes,
            groups=table.groups,
            **(table.timing._asdict() if table.timing else {}),
            ids=table.ids,
            prices=read_prices(prices, sources, name_of(reading.tables[0]), reading.decimal) if prices else None,
            folds=folds if table.groups is None else min(folds, table.groups.nunique()),
            commands=commands,
            progress=progress,
        )
    kinds: dict[str, list[str]] = {}
    for name, source in sources.items():
        kinds.setdefault(type(source).__name__, []).append(name)
    screen.say("Sources: " + "; ".join(f"{listing(names)} ({kind})" for kind, names in kinds.items()) + ".", "")
    _conclude(result, folder, screen)


def _conclude(result: xr.Dataset, folder: Path, screen: Terminal, *remarks: str) -> None:
    """Print the findings, the suggested commands and the path of the evaluation report."""
    screen.say(*result.attrs["findings"], "")
    screen.say(*(f"{purpose}\n  {command}" for purpose, command in result.attrs["commands"].items()), *remarks)
    screen.say(f"The report is {folder / report.OUTPUTS[1]}, with its tables as CSV beside it.")


def _evaluate_raters(reading: Reading, plan: Learning, images: Images, folder: Path, screen: Terminal) -> None:
    request, outputs = request_of(reading), [folder / name for name in rater_report.OUTPUTS]
    table, fusion = training.read(request, plan, images, outputs, screen.progress)
    commands = {
        rater_report.FOR_THE_ANSWERS: _command("fuse", reading, plan),
        "To fit a model for later items:": _command("fit", reading, plan),
    }
    with screen.steps("Learning from agreement") as progress:
        result = rater_report.evaluate_raters(
            table.X,
            folder,
            sources=fusion.sources,
            classes=table.classes,
            sample_weight=table.weights,
            ids=table.ids,
            commands=commands,
            progress=progress,
        )
    screen.say(*training.reading_summary(table, request), "")
    _conclude(result, folder, screen, "If a column holds the true classes, name it with --target.")


def _evaluate_numbers(reading: Reading, plan: Learning, folder: Path, folds: int, screen: Terminal) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    request, outputs = request_of(reading), [folder / name for name in report.OUTPUTS]
    table, fusion = training.read(request, plan, Images(), outputs, screen.progress)
    if table.y is None:
        raise ValueError(
            "Evaluating a number needs some true values, in the column of --target. Without them, use fit, which "
            "describes the sources from their agreement."
        )
    screen.say(*training.reading_summary(table, request), "")
    if table.groups is not None:
        folds = min(folds, table.groups[table.y.notna()].nunique())
    table = _expand_weights(table)
    screen.warned_rows = "omitted"
    commands = {"To fit the model:": _command("fit", reading, plan), report.FOR_NEW_ROWS: report.PREDICT.format("")}
    with screen.steps("Evaluating") as progress:
        result = number_report.evaluate_numbers(
            table.X,
            table.y,
            folder,
            fusion=fusion,
            groups=table.groups,
            ids=table.ids,
            folds=folds,
            commands=commands,
            progress=progress,
        )
    _conclude(result, folder, screen)


def _expand_weights(table: TrainingTable) -> TrainingTable:
    """Repeat each row as many times as its weight, because cross-validation splits single samples."""
    if table.weights is None:
        return table
    if (table.weights % 1).any() or table.weights.sum() > _MOST_COUNTED_ROWS:
        raise ValueError(
            f"For evaluate, --weight must count rows: whole numbers, {_MOST_COUNTED_ROWS:,} in all at most."
        )
    rows = np.repeat(np.arange(len(table.weights)), table.weights.to_numpy(int))

    def repeated(values: Any) -> Any:
        return None if values is None else values.iloc[rows].reset_index(drop=True)

    X = {name: repeated(values) for name, values in table.X.items()}
    return replace(
        table, X=X, y=repeated(table.y), ids=repeated(table.ids), groups=repeated(table.groups), weights=None
    )


def _command(name: str, reading: Reading, *others: Any) -> str:
    """Return the command line that runs the command `name` with the options that the user gave."""
    words = ["consilience", name, *map(str, reading.tables)]
    for group in (*others, replace(reading, tables=[])):
        for field in fields(group):
            given = getattr(group, field.name)
            option = "--id" if field.name == "identifier" else f"--{field.name.replace('_', '-')}"
            for value in given if isinstance(given, list) else filter(None, [given]):
                words += [option] if value is True else [option, str(value)]
    return shlex.join([*words, "-o", "model.nc" if name == "fit" else "answers.csv"])
