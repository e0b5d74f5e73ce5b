"""The command `evaluate`."""

from pathlib import Path
from typing import Any

from consilience.commands import training
from consilience.commands.declarations import request_of
from consilience.commands.options import Images, Learning, Reading
from consilience.commands.terminal import Terminal
from consilience.experiments import report
from consilience.experiments.validation import default_models


def evaluate(reading: Reading, plan: Learning, images: Images, folder: Path, folds: int, screen: Terminal) -> None:
    if plan.target is None and not images.read:
        raise ValueError("Name the column of true classes with --target.")
    folder.mkdir(parents=True, exist_ok=True)
    request = request_of(reading)
    table, fusion = training.read(request, plan, images, [folder / name for name in report.OUTPUTS], screen.progress)
    own = {"your model": fusion} if plan.model else {"published": fusion} if plan.preset else {}
    sources = dict(fusion.sources or {})
    with screen.progress.status("Evaluating") as status:
        folds = folds if table.groups is None else min(folds, table.groups.nunique())
        options: dict[str, Any] = {"models": own | default_models(), "groups": table.groups, "folds": folds}
        result = report.evaluate(table.X, table.y, folder, sources=sources, progress=status.update, **options)
    screen.say(*training.account_of(table, request))
    screen.say("Sources: " + ", ".join(f"{name} ({type(source).__name__})" for name, source in sources.items()))
    screen.say(*result.attrs["findings"], f"The report is {folder / report.OUTPUTS[1]}.")
