"""The command `fit`, and the reading of a training table, which `fuse` and `evaluate` share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from sklearn.base import clone

import consilience as cs
from consilience.commands import numbers
from consilience.commands.declarations import declared, file_of, request_of, source_kinds
from consilience.commands.images import chosen_reader, read_images, refuse_image_options
from consilience.commands.options import Images, Learning, Reading, split
from consilience.commands.pictures import Sketches, drawing
from consilience.commands.showing import description
from consilience.commands.terminal import Terminal
from consilience.core.files import protect
from consilience.core.wording import listing, require_known
from consilience.models.data.inputs import of_sources
from consilience.models.fusion import Fusion
from consilience.models.number import NumberFusion
from consilience.tables.hierarchies import read_hierarchy, with_hierarchy
from consilience.tables.layouts import Request
from consilience.tables.reading import Roles, TrainingTable, read_training

_FUSIONS: Any = Fusion, NumberFusion


def fit(reading: Reading, plan: Learning, images: Images, output: Path, screen: Terminal) -> None:
    request = request_of(reading)
    with drawing(images.pictures, screen.progress) as sketches:
        table, fusion = read(request, plan, images, [output], screen.progress, sketches)
        cs.save(fitted(fusion, table, screen.progress), output)
        screen.say(*reading_summary(table, request), *description(fusion))
        has_kinds = isinstance(fusion, Fusion) and not images.read
        screen.say(f"Saved {output}." + has_kinds * " To read a source as another kind, use --kind NAME=KIND.")


def fitted(fusion: Fusion | NumberFusion, table: TrainingTable, progress: Console) -> Fusion | NumberFusion:
    with progress.status("Fitting"):
        options = {"groups": table.groups, "sample_weight": table.weights}
        if isinstance(fusion, Fusion):
            options |= {"classes": table.classes, **(table.timing._asdict() if table.timing else {})}
        fusion.fit(table.X, table.y, **options)
    fusion.table_ = table.notes
    return fusion


def reading_summary(table: TrainingTable, request: Request) -> list[str]:
    """Return lines that say what was read, and what was read as missing, skipped or left out."""
    labelled = 0 if table.y is None else table.y.count()
    weight = "" if table.weights is None else f" They count as {table.weights.sum():,.10g}."
    return [f"Read {len(table.ids):,} rows, {labelled:,} with a label.{weight}", *request.journal.lines()]


def chosen_fusion(plan: Learning) -> Fusion | NumberFusion:
    if len(given := [f"--{name}" for name in ("model", "engine", "preset") if getattr(plan, name)]) > 1:
        raise ValueError(f"{given[0]} already says which engine to use. Leave out {given[1]}.")
    if plan.model:
        return clone(declared(plan.model, "--model", _FUSIONS, "a fusion"))
    return {"bayes": cs.BayesFusion, "belief": cs.BeliefFusion, "number": NumberFusion}[plan.engine or "bayes"]()


def read(
    request: Request,
    plan: Learning,
    images: Images,
    outputs: list[Path],
    progress: Console,
    sketches: Sketches | None = None,
) -> tuple[TrainingTable, Fusion | NumberFusion]:
    """Read the training rows, and choose each source's kind from --kind, the declared fusion, or its values."""
    fusion = chosen_fusion(plan)
    kinds = source_kinds(plan.kind or (), request.ignore)
    scripts = map(file_of, filter(None, [plan.model, images.read]))
    inputs = [*request.paths, *filter(None, [plan.hierarchy]), *scripts]
    for output in outputs:
        protect(inputs, output)
    if isinstance(fusion, NumberFusion):
        numbers.require_suitable(request, plan, images)
        with progress.status("Reading"):
            table = read_training(request, Roles(plan.target, plan.group, plan.weight, numeric=True))
        return (table if table.y is None or table.y.count() else replace(table, y=None)), fusion
    if images.read:
        if plan.weight or plan.classes or plan.hierarchy or request.sequence or request.time:
            raise ValueError(
                "--weight, --classes, --hierarchy, --sequence and --time go with a table of readings, and not "
                "with --read."
            )
        table, preset = _from_images(request, plan, images, outputs, progress, sketches)
        fusion = preset if plan.preset else fusion
        known = dict(fusion.sources or preset.sources or {})
        require_known([*kinds, *known], preset.sources or (), noun="source", where="The declaration")
        return replace(table, X=of_sources(table.X, known)), fusion.set_params(sources=known | kinds)
    refuse_image_options(images)
    if plan.preset:
        raise ValueError("--preset goes with images. Add --read documents or --read leaves.")
    if (request.sequence or request.time) and not isinstance(fusion, cs.BayesFusion):
        raise ValueError(
            "The belief engine answers row by row. Leave out --sequence and --time, or use --engine bayes."
        )
    if plan.hierarchy and plan.classes:
        raise ValueError("--hierarchy already lists the classes. Leave out --classes.")
    hierarchy, names = (
        read_hierarchy(plan.hierarchy, request.dialect) if plan.hierarchy else (None, split(plan.classes))
    )
    roles = Roles(
        target=plan.target,
        group=plan.group,
        weight=plan.weight,
        classes=names,
        kinds=dict(fusion.sources or {}) | kinds,
        only_declared=bool(fusion.sources),
        numeric=False if plan.engine or plan.model else None,
    )
    with progress.status("Reading"):
        table = read_training(request, roles)
    if hierarchy is not None:
        table, columns = with_hierarchy(table, hierarchy)
        if columns:
            request.journal.remark(f"Read as labels, because they are levels of the hierarchy: {listing(columns)}.")
    problem = fusion._resolved(table.X, table.y, table.kinds, classes=table.classes, infer_rest=True)
    return table, fusion.set_params(sources=problem.sources)


def _from_images(
    request: Request,
    plan: Learning,
    images: Images,
    outputs: list[Path],
    progress: Console,
    sketches: Sketches | None,
) -> tuple[TrainingTable, Fusion]:
    """Return the rows that have at least one readable image, and the preset's fusion."""
    from consilience import presets
    from consilience.tables.manifests import read_manifest

    reader: Any = chosen_reader(images)
    of_plants = str(images.read).lower() in ("leaves", "plants")
    parts = ("leaf", "bark") if of_plants else reader.parts
    manifest = read_manifest(request, parts, plan.target, plan.group, training=True, any_parts=of_plants)
    if of_plants:
        organs = list(manifest.files.dropna(axis=1, how="all")) or ["leaf"]
        reader.set_params(organs=[organ for organ in organs if organ != "leaf" or "leaf" in reader.organs])
    elif further := list(manifest.files.columns[len(parts) :]):
        raise ValueError(
            f"The column {further[0]!r} has images, but is none of {listing(parts)}. Rename it, or --ignore it."
        )
    reader, fusion = presets.preset_for(reader, bool(plan.preset))
    for output in outputs:
        protect(manifest.paths(), output)
    X = read_images(reader, manifest.files[list(reader.parts)], sketches, progress).table
    usable = X.notna().any(axis=1)
    if not usable.any():
        raise ValueError("None of the images could be used.")
    if not usable.all():
        progress.print(f"Warning: {(~usable).sum():,} of {len(usable):,} rows have no usable image, and are left out.")
    y, groups = (None if own is None else own[usable] for own in (manifest.y, manifest.groups))
    notes = {"id": request.identifier, "target": plan.target}
    return TrainingTable(X=X[usable], y=y, groups=groups, ids=manifest.ids[usable], notes=notes), fusion
