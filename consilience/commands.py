"""What the commands `fit`, `predict`, `evaluate` and `show` do."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from rich.console import Console
from rich.table import Column, Table
from sklearn.base import clone

import consilience as cs
from consilience.core.files import replacing
from consilience.core.wording import listing, require_choice
from consilience.models.fusion import Fusion
from consilience.models.inputs import all_readings, read_sources
from consilience.models.sources.base import Source
from consilience.models.sources.kinds import infer_kind
from consilience.models.storage.file import save_rows
from consilience.models.training import read_classes, read_labels
from consilience.tables.reading import Request, TrainingTable, read_new, read_training
from consilience.tables.writing import answers, write_csv

_KINDS = "category", "measurement", "features", "scores", "logits", "likelihoods"


def fit(
    request: Request,
    output: Path,
    target: str | None,
    group: str | None,
    engine: str | None,
    kinds: Sequence[str],
    model: str | None,
    consoles: tuple[Console, Console],
) -> None:
    out, progress = consoles
    fusion = _declared(model) if model else cs.BeliefFusion() if engine == "belief" else cs.BayesFusion()
    if model and engine:
        raise ValueError("--model already says which engine to use. Leave out --engine.")
    _protect([*request.paths, *([Path(model.rpartition(":")[0])] if model else [])], output)
    with progress.status("Reading") as status:
        table, sources = _read(request, target, group, kinds, fusion)
        status.update(f"Fitting {len(table.X)} sources")
        fusion.set_params(sources=sources).fit(table.X, table.y, groups=table.groups)
        fusion.table_ = table.notes | {"target": target}
        cs.save(fusion, output)
    labelled = 0 if table.y is None else table.y.count()
    out.print(
        f"Read {len(next(iter(table.X.values()))):,} rows, {labelled:,} with a label."
        + f" Not sources: {listing(table.left_out)}." * bool(table.left_out)
    )
    _describe(fusion, out)
    out.print(f"Saved {output}. To read a source as another kind, use --kind NAME=KIND.")


def predict(
    model: Path, request: Request, output: Path | None, top: int | None, trusted: Sequence[str], progress: Console
) -> None:
    if output is not None:
        _protect([model, *request.paths], output)
        require_choice(output.suffix.lower(), (".csv", ".nc"), "The ending of the output")
    fusion = _load(model, trusted)
    if not isinstance(fusion, Fusion):
        raise ValueError(f"{model} holds a {type(fusion).__name__}, but predict needs a model that fit made.")
    done = 0

    def parts() -> Iterator[xr.Dataset]:
        nonlocal done
        with progress.status("Predicting") as status:
            for ids, X in read_new(request, fusion):
                result = answers(fusion, X, ids, done, top)
                yield result
                done += result.sizes["sample"]
                status.update(f"Predicting: {done:,} rows done")
        if not done:
            raise ValueError(f"{request.paths[0]} has a header, but no rows.")

    if output is None:
        return write_csv(parts(), sys.stdout.buffer)
    if output.suffix.lower() == ".nc":
        save_rows(parts(), output)
    else:
        with replacing(output) as partial, partial.open("wb") as file:
            write_csv(parts(), file)
    return progress.print(f"Wrote {done:,} rows to {output}.")


def evaluate(
    request: Request,
    folder: Path,
    target: str,
    group: str | None,
    kinds: Sequence[str],
    model: str | None,
    folds: int,
    consoles: tuple[Console, Console],
) -> None:
    from consilience.experiments import report
    from consilience.experiments.validation import default_models

    out, progress = consoles
    own = _declared(model) if model else None
    folder.mkdir(parents=True, exist_ok=True)
    for name in report.OUTPUTS:
        _protect(request.paths, folder / name)
    with progress.status("Reading") as status:
        table, sources = _read(request, target, group, kinds, own)
        models = None if own is None else {"your model": own.set_params(sources=sources)} | default_models()
        folds = folds if table.groups is None else min(folds, table.groups.nunique())
        options: dict[str, Any] = {"models": models, "sources": sources, "groups": table.groups, "folds": folds}
        result = report.evaluate(table.X, table.y, folder, progress=status.update, **options)
    out.print("Sources: " + ", ".join(f"{name} ({type(source).__name__})" for name, source in sources.items()))
    out.print(*result.attrs["findings"], f"The report is {folder / report.OUTPUTS[1]}.", sep="\n")


def _read(
    request: Request, target: str | None, group: str | None, kinds: Sequence[str], fusion: Fusion | None
) -> tuple[TrainingTable, dict[str, Source]]:
    """Read a training table, and settle each source's kind: from --kind, the `fusion`, or its values."""
    own = {} if fusion is None else dict(fusion.sources or {})
    declared = own | dict(map(_kind, kinds))
    table = read_training(request, target, group, declared, only_declared=bool(own))
    batch = read_sources(table.X)
    classes, readings = read_classes(read_labels(table.y, batch)), all_readings(batch, list(table.X))
    return table, {name: declared.get(name) or infer_kind(readings[name], classes) for name in table.X}


def show(path: Path, trusted: Sequence[str], out: Console) -> None:
    loaded = _load(path, trusted)
    if isinstance(loaded, Fusion):
        _describe(loaded, out)
    else:
        out.print(repr(loaded))


def _describe(fusion: Fusion, out: Console) -> None:
    rule = f" with the rule {fusion.rule_}" if isinstance(fusion, cs.BeliefFusion) else ""
    out.print(f"{type(fusion).__name__}{rule}, for {len(fusion.classes_)} classes: {listing(fusion.classes_)}")
    summary = fusion.summary().to_pandas()
    table = Table(
        Column("source", overflow="fold"),
        "kind",
        *(Column(name, justify="right") for name in summary.columns[1:]),
        box=None,
    )
    for name, (kind, rows, *figures) in summary.iterrows():
        table.add_row(str(name), kind, f"{rows:,}", *("" if np.isnan(value) else f"{value:.3f}" for value in figures))
    out.print(table)


def _load(path: Path, trusted: Sequence[str]) -> Any:
    if trusted:
        # The user's own classes are usually in a file beside their work.
        sys.path.append(str(Path.cwd()))
    return cs.load(path, trusted=trusted)


def _protect(inputs: Sequence[Path], output: Path) -> None:
    for path in inputs:
        if output.exists() and path.exists() and output.samefile(path):
            raise ValueError(f"The output {output} is also an input, and would be overwritten. Give it another name.")
    if not output.resolve().parent.is_dir():
        raise ValueError(f"Cannot write {output}: its folder does not exist.")


def _kind(text: str) -> tuple[str, Source]:
    name, _, kind = text.rpartition("=") if ":" not in text.partition("=")[2] else text.partition("=")
    kind, _, positive = kind.partition(":")
    if not name:
        raise ValueError(f"--kind is {text!r}. Give NAME=KIND, such as height=measurement.")
    require_choice(kind.lower(), _KINDS, f"The kind of {name!r}")
    scale: Any = {"scores": "probability", "logits": "logit", "likelihoods": "likelihood"}.get(kind.lower())
    return name, cs.Scores(scale, positive=positive or None) if scale else getattr(cs, kind.title())()


def _declared(reference: str) -> Fusion:
    """Import file.py:name. It becomes a module of that name, so that its classes can be saved and found again."""
    file, _, name = reference.rpartition(":")
    path = Path(file).resolve()
    if path.suffix != ".py" or not path.is_file():
        raise ValueError(
            f"--model is {reference!r}. Give an existing Python file and a name in it, as in model.py:fusion."
        )
    sys.path.insert(0, str(path.parent))
    try:
        module = import_module(path.stem)
        if Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"Python has another module called {path.stem}; rename the file")
        found = getattr(module, name)
        found = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"{reference} failed with {type(error).__name__}: {error}") from error
    if not isinstance(found, Fusion):
        raise ValueError(f"{reference} is a {type(found).__name__}, but a BayesFusion or BeliefFusion is needed.")
    return clone(found)
