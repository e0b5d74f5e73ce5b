"""Write a fusion as an ONNX file, after checking that the file gives the fusion's answers."""

import warnings
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np

from consilience.core.aliases import FilePath
from consilience.core.extras import needing
from consilience.core.files import replacing
from consilience.core.wording import show
from consilience.models.bridges import contour, onnx_graph, privacy
from consilience.models.bridges.pictures import Pictures
from consilience.models.bridges.trial import as_python, trial_rows
from consilience.models.fusion import Fusion
from consilience.models.learning.rows import TrainingRows
from consilience.models.model import FittedModel
from consilience.models.number import NumberFusion
from consilience.models.numbers.export import export_number
from consilience.models.time import export as over_time

# The file computes in single precision, which can move a reading into the next bin. A small fraction of the rows may
# therefore exceed the tolerance.
_TOLERANCE, _ROWS_OFF = 1e-3, 0.01


def export(
    fusion: Fusion | NumberFusion,
    path: FilePath,
    *,
    models: FilePath | None = None,
    allow_small_classes: bool = False,
    allow_rare_values: bool = False,
) -> None:
    """Write a fitted fusion as one ONNX file of standard operators. Needs the extra `onnx`.

    The file holds no training row. It is first run on rows like the training rows, and is written only if it agrees
    with `predict_proba`.

    Parameters
    ----------
    fusion : BayesFusion, BeliefFusion or NumberFusion
        A fitted fusion. A `BeliefFusion` must have the rule "dempster_contour".
    path : str or path-like
        The file to write.
    models : str or path-like, optional
        The folder that holds the image network, as for `PlantReader`.
    allow_small_classes : bool, default False
        Export a class of fewer than five training rows, although the file then nearly reveals those rows.
    allow_rare_values : bool, default False
        Keep the categories seen in fewer than five rows. By default they are pooled as "(other)".

    Notes
    -----
    The graph has one float32 input for each source, named after it, of shape (rows, fields), with NaN where the reading
    is missing. A category is given as its position in the source's `states`, in the file's metadata. The outputs are
    `probability` (rows, classes) and `fault` (rows, sources). An `Embedding` adds `known` and `recognised`. A
    `NumberFusion` gives `estimate`, `lower`, `upper` and `fault`.

    A fusion fitted on recordings is exported as one step of its filter, with the extra inputs `state` and `elapsed` and
    the extra output `next_state`. A fusion fitted on a `PlantReader`'s table includes the image network, with an extra
    input of shape (rows, side, side, 3) for each organ.

    Examples
    --------
    >>> import tempfile, onnxruntime, consilience as cs
    >>> fusion = cs.BayesFusion().fit({"height": [17, 19, 18, 16, 20, 25, 27, 26, 24, 28]}, ["elm"] * 5 + ["oak"] * 5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     cs.export(fusion, f"{folder}/model.onnx")
    ...     session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    >>> session.run(["probability"], {"height": [[26.0]]})[0].argmax(axis=1).tolist()
    [1]
    """
    if isinstance(fusion, NumberFusion):
        return export_number(fusion._fitted(), path)
    if not isinstance(fusion, Fusion):
        raise ValueError(f"A {type(fusion).__name__} cannot be exported. Give a fitted fusion.")
    _require_exportable(fusion._fitted())
    with needing("onnx"):
        import onnxruntime

    pictures = Pictures.of(fusion, models)
    # With an image network the descriptors are optional, and a species may have few leaves with a clean outline. They
    # may therefore drop a small class instead of stopping the export.
    spare = [name for name in fusion.sources_ if pictures and name not in pictures.organs.values()]
    allowed = {"allow_small_classes": allow_small_classes, "allow_rare_values": allow_rare_values}
    model, rows, notes = privacy.publishable(fusion.model_, fusion.training_.rows, spare, **allowed)
    about = onnx_graph.description(model, notes, pictures)
    about["holds"] = privacy.contents(model, rows, rare_values=allow_rare_values)
    shapes = {source["name"]: (len(source["fields"]),) for source in about["sources"]}
    outputs = onnx_graph.row_outputs if model.belief is None else contour.contour_outputs
    if model.chain is not None:
        about |= over_time.step_description(model.chain, sum(width for (width,) in shapes.values()))
        shapes |= {"state": (about["state_size"],), "elapsed": (1,)}
        outputs = over_time.step_outputs
    content = onnx_graph.graph(model, about, shapes, outputs, pictures).SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    _require_agreement(copy(fusion)._adopt(model, fusion.training_), rows, about, session, pictures)
    with replacing(path) as partial:
        partial.write_bytes(content)


def _require_exportable(model: FittedModel) -> None:
    if model.belief is not None and (rule := model.belief.pipeline.rule_name) != contour.RULE:
        raise ValueError(
            f"A BeliefFusion cannot be exported with the rule {rule!r}, which builds sets of classes. Fit it with "
            f"rule={contour.RULE!r}, or fit a BayesFusion on the same sources."
        )
    reserved = [*onnx_graph.RESERVED, *(over_time.RESERVED if model.chain else ())]
    if any(source.recognises for source in model.sources.values()):
        reserved += onnx_graph.RECOGNITION
    for name, source in model.sources.items():
        if obstacle := source.obstacle("export"):
            raise ValueError(f"Source {show(name)} cannot be exported: it is {obstacle}")
        if name in reserved:
            raise ValueError(
                f"Source {show(name)} cannot be exported under that name, which the graph needs. Rename it."
            )


def _require_agreement(
    fusion: Fusion, sample: TrainingRows, about: Mapping[str, Any], session: Any, pictures: Pictures | None
) -> None:
    trial = list(
        zip(fusion.sources_, about["sources"], trial_rows(fusion.model_, sample, about["sources"]), strict=True)
    )
    X = {name: as_python(described, values) for name, described, values in trial}
    inputs = {described["name"]: values.astype(np.float32) for _, described, values in trial}
    rows, timed = len(trial[0][2]), "state_size" in about
    missing = {given.name: np.full((1, *given.shape[1:]), np.nan, np.float32) for given in session.get_inputs()}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        expected = fusion.predict_proba(X, sequences=np.zeros(rows) if timed else None, look_ahead=not timed)
    if pictures:
        pictures.require_agreement(session, missing)
    # Rows are run one at a time, because a filter needs that and because it keeps the picture inputs small.
    given, found = dict(missing), np.empty_like(expected)
    for row in range(rows):
        given |= {name: values[row : row + 1] for name, values in inputs.items()}
        found[row], *state = session.run(["probability", *["next_state"] * timed], given)
        given |= dict(zip(["state"], state, strict=False))
    off = ~(np.abs(found - expected).max(axis=1) <= _TOLERANCE)
    if off.mean() > _ROWS_OFF or np.isnan(found).any():
        raise ValueError(
            f"The exported graph differs from the fusion in {off.sum()} of {rows} trial rows, so nothing was "
            "written. It works in single precision: if a reading varies only in its later digits, as a time stamp "
            "does, subtract its offset and fit again."
        )
