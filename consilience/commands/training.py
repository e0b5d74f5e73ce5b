"""The commands `fit` and `evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from sklearn.base import clone

import consilience as cs
from consilience.commands.declarations import declared, file_of, source_kind
from consilience.commands.images import ImageOptions, read_images
from consilience.commands.showing import describe
from consilience.core.files import protect
from consilience.core.wording import listing, require_known
from consilience.models.fusion import Fusion
from consilience.models.inputs import of_sources, read_sources
from consilience.models.sources.problem import resolve
from consilience.tables.manifests import read_manifest
from consilience.tables.reading import Request, TrainingTable, read_training


@dataclass(frozen=True)
class Plan:
    """What is to be learned, and by which model."""

    target: str | None = None
    group: str | None = None
    kind: Sequence[str] | None = None
    model: str | None = None
    engine: str | None = None
    preset: str | None = None

    def fusion(self) -> Fusion:
        if len(given := [f"--{name}" for name in ("model", "engine", "preset") if getattr(self, name)]) > 1:
            raise ValueError(f"{given[0]} already says which engine to use. Leave out {given[1]}.")
        if self.model:
            return clone(declared(self.model, "--model", Fusion, "a BayesFusion or BeliefFusion"))
        return cs.BeliefFusion() if self.engine == "belief" else cs.BayesFusion()


def fit(request: Request, plan: Plan, images: ImageOptions, output: Path, out: Console, progress: Console) -> None:
    table, fusion = _read(request, plan, images, [output], progress)
    with progress.status(f"Fitting {len(fusion.sources or ())} sources"):
        fusion.fit(table.X, table.y, groups=table.groups)
        fusion.table_ = table.notes | {"target": plan.target}
        cs.save(fusion, output)
    labelled = 0 if table.y is None else table.y.count()
    out.print(
        f"Read {read_sources(table.X).rows:,} rows, {labelled:,} with a label."
        + f" Not sources: {listing(table.left_out)}." * bool(table.left_out)
    )
    describe(fusion, out)
    out.print(f"Saved {output}." + " To read a source as another kind, use --kind NAME=KIND." * (not images.read))


def evaluate(
    request: Request, plan: Plan, images: ImageOptions, folder: Path, folds: int, out: Console, progress: Console
) -> None:
    from consilience.experiments import report
    from consilience.experiments.validation import default_models

    if plan.target is None and not images.read:
        raise ValueError("Name the column of true classes with --target.")
    folder.mkdir(parents=True, exist_ok=True)
    table, fusion = _read(request, plan, images, [folder / name for name in report.OUTPUTS], progress)
    own = {"your model": fusion} if plan.model else {"published": fusion} if plan.preset else {}
    sources = dict(fusion.sources or {})
    with progress.status("Evaluating") as status:
        folds = folds if table.groups is None else min(folds, table.groups.nunique())
        options: dict[str, Any] = {"models": own | default_models(), "groups": table.groups, "folds": folds}
        result = report.evaluate(table.X, table.y, folder, sources=sources, progress=status.update, **options)
    out.print("Sources: " + ", ".join(f"{name} ({type(source).__name__})" for name, source in sources.items()))
    out.print(*result.attrs["findings"], f"The report is {folder / report.OUTPUTS[1]}.", sep="\n")


def _read(
    request: Request, plan: Plan, images: ImageOptions, outputs: list[Path], progress: Console
) -> tuple[TrainingTable, Fusion]:
    """Read the training rows, and settle each source's kind: from --kind, the declared fusion, or its values."""
    fusion, kinds = plan.fusion(), dict(map(source_kind, plan.kind or ()))
    for output in outputs:
        protect([*request.paths, *map(file_of, filter(None, [plan.model, images.read]))], output)
    if images.read:
        table, preset = _from_images(request, plan, images, outputs, progress)
        fusion = preset if plan.preset else fusion
        known = dict(fusion.sources or preset.sources or {})
        require_known([*kinds, *known], preset.sources or (), noun="source", where="The declaration")
        return replace(table, X=of_sources(table.X, known)), fusion.set_params(sources=known | kinds)
    images.require_none()
    if plan.preset:
        raise ValueError("--preset goes with images. Add --read documents or --read leaves.")
    known = dict(fusion.sources or {}) | kinds
    with progress.status("Reading"):
        table = read_training(request, plan.target, plan.group, known, only_declared=bool(fusion.sources))
    return table, fusion.set_params(sources=resolve(table.X, table.y, known, infer_rest=True).sources)


def _from_images(
    request: Request, plan: Plan, images: ImageOptions, outputs: list[Path], progress: Console
) -> tuple[TrainingTable, Fusion]:
    """Return the rows of which some image could be read, and the preset's fusion."""
    from consilience import presets

    reader = images.reader()
    manifest = read_manifest(request, reader.parts, plan.target, plan.group, training=True)
    further = list(manifest.files.columns[len(reader.parts) :])
    if further and str(images.read).lower() != "leaves":
        raise ValueError(
            f"The column {further[0]!r} has images, but is none of {listing(reader.parts)}. Rename it, or --ignore it."
        )
    reader, fusion = presets.preset_for(reader.set_params(organs=further) if further else reader, bool(plan.preset))
    for output in outputs:
        protect(manifest.paths(), output)
    X = read_images(reader, manifest.files, images.pictures, progress).table
    usable = X.notna().any(axis=1)
    if not usable.any():
        raise ValueError("None of the images could be used.")
    if not usable.all():
        progress.print(f"Warning: {(~usable).sum():,} of {len(usable):,} rows have no usable image, and are left out.")
    y, groups = (None if own is None else own[usable] for own in (manifest.y, manifest.groups))
    return TrainingTable(X[usable], y, groups, [], {"id": request.identifier}), fusion
