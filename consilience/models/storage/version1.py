"""The migration from format version 1, which rebuilds each of its records as a current one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from consilience.core.numerics import Floats
from consilience.core.records import Record
from consilience.models.learning.rows import TrainingRows
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel, network_of
from consilience.models.sources.tables import TablePrior, frequencies, with_faults
from consilience.models.storage import schema
from consilience.models.trust.corrections import BeliefRule
from consilience.models.trust.parameters import Trust
from consilience.models.trust.reports import report_of

Parts = dict[str, Any]
# Version 1 stored each part under its attribute's name. Unless it is listed here, its current name is the same without
# the underscores.
_RENAMED = {
    "states_": "state_names",
    "_coder": "seen",
    "prior_": "shares",
    "_known": "scored",
    "_positive": "detected",
    "_final": "trained",
    "_seen": "hashes",
    "_seen_reports": "held_out",
    "landmarks_": "vectors",
}


def _renamed(name: str) -> Callable[[Parts], Any]:
    return lambda parts: schema.RECORDS[name].build({_RENAMED.get(k, k.strip("_")): v for k, v in parts.items()})


def _rows(parts: Parts) -> TrainingRows:
    counts = {source: counted for source, counted in enumerate(parts.pop("counts")) if counted is not None}
    reports = tuple(map(report_of, parts.pop("reports")))
    return TrainingRows(counts=counts, reports=reports, stands_for=parts.pop("shares"), **parts)


def _trust(parts: Parts, state: TrainingState) -> Trust:
    parts, (sources, classes) = dict(parts), parts["bias"].shape
    shifts = [parts.pop("confusion"), parts.pop("confusion_alone")]
    overlap = parts.pop("overlap")
    size = classes if any(matrix is not None for matrices in shifts for matrix in matrices) else 0
    shift, alone = np.array([[np.zeros((size, size)) if m is None else m for m in matrices] for matrices in shifts])
    counts = np.diff(overlap["bounds"])
    kept = np.arange(max(counts.max(), 1)) < counts[:, None]
    others, shares = np.zeros(kept.shape, dtype=np.int64), np.zeros(kept.shape)
    others[kept], shares[kept] = overlap["others"], overlap["shares"]
    return Trust(
        class_shares=parts.pop("mix"),
        failure_shares=np.full(classes, 1 / classes),
        alarm=np.full(sources, 0.5),
        is_classifier=np.array([source not in state.priors for source in range(sources)]),
        class_shift=shift,
        class_shift_alone=alone,
        overlap_with=others,
        overlap=shares,
        overlap_spread=overlap["spread"],
        **parts,
    )


def _fusion(parts: Parts) -> Any:
    experience, sources, classes = parts["_experience"], parts["sources_"], parts["classes_"]
    state = TrainingState(
        rows=experience["memory"],
        priors={source: prior for source, prior in enumerate(experience["priors"]) if prior is not None},
        settings=experience["settings"],
        class_shares=experience["mix"],
        expected_faults=experience["expected_faults"],
    )
    trust = _trust(parts.get("trust") or experience["trust"], state)
    belief = None
    if "graph_" in parts:
        network = parts["graph_"].network
    else:
        corrections = {name: part for name, part in parts["_corrector"].items() if name not in ("prior", "relative")}
        belief = BeliefRule(pipeline=parts["_pipeline"], **corrections)
        tables = [_table(state, source, rate) for source, rate in enumerate(trust.fault_rate)]
        network = network_of(classes, parts["prior_"], sources, tables)
    model = FittedModel(
        sources=sources, classes=classes, network=network, trust=trust, belief=belief, reader=parts.get("reader_")
    )
    renamed = {"n_features_in_": "columns", "feature_names_in_": "headers", "table_": "table"}
    parts = {renamed.get(name, name): part for name, part in parts.items()} | {"model": model, "training": state}
    return schema.RECORDS["BayesFusion" if belief is None else "BeliefFusion"].build(parts)


def _table(state: TrainingState, source: int, fault_rate: float) -> Floats:
    """Smooth a table exactly as version 1 did, because a belief fusion of that version stored only the counts."""
    if source not in state.priors:
        return with_faults(np.eye(len(state.class_shares)), fault_rate, state.class_shares)
    counts, prior = state.rows.counts[source], state.priors[source]
    added = (
        _smoothing(counts, prior) if prior.pseudo_count is None else np.full(counts.shape, float(prior.pseudo_count))
    )
    return with_faults(frequencies(counts, added), np.nan_to_num(state.settings.fault_rate[source]), state.class_shares)


def _smoothing(counts: Floats, prior: TablePrior) -> Floats:
    """Return version 1's pseudo-counts: the Dirichlet prior, from a grid, with the highest marginal likelihood."""
    total = counts.sum()
    totals = counts.sum(axis=1)
    strengths = 2.0 ** np.arange(-1, 14)[:, None]
    pooled = (counts.sum(axis=0) + 1 / counts.shape[1]) / (total + 1)
    names = prior.votes == np.c_[: len(counts)]
    chance = totals @ names @ pooled
    skill = np.clip((counts[names].sum() - chance + 1) / (total - chance + 2), 0, 1) * names.any(axis=1, keepdims=True)
    shares = np.vstack([(counts + pooled) / (counts + pooled).sum(axis=1, keepdims=True), pooled])
    scores = ndtri(pooled.cumsum() - pooled / 2)
    squares = (scores - (shares @ scores)[:, None]) ** 2
    logs = -squares / (2 * (shares * squares).sum(axis=1, keepdims=True) + 0.01)
    gaussians = 0.99 * softmax(logs[:-1] - logs[-1] + np.log(pooled), axis=1) + 0.01 * pooled
    patterns = np.array([skill * names + (1 - skill) * pooled, gaussians][: 1 + prior.ordered])
    seen = counts > 0
    added = strengths * patterns[:, None, seen]
    evidence = (gammaln(added + counts[seen]) - gammaln(added)).sum(axis=2)
    penalty = np.log(strengths[:, 0] / len(pooled)) ** 2 / 18
    evidence -= (gammaln(strengths + totals) - gammaln(strengths)).sum(axis=1) + penalty
    evidence[1:] -= 2 * counts.any(axis=1).sum() - 2
    pattern, strength = np.unravel_index(evidence.argmax(), evidence.shape)
    return strengths[strength] * patterns[pattern]


_BUILDERS: dict[str, Callable[[Parts], Any]] = {
    **{name: _renamed(name) for name in ("Category", "Measurement", "Scores", "Features", "KernelDiscriminant")},
    **dict.fromkeys(("Experience", "Trust", "Overlap", "Corrector"), dict),
    **dict.fromkeys(("BayesFusion", "BeliefFusion"), _fusion),
    "Memory": _rows,
}
RECORDS = schema.RECORDS | {name: Record(object, dict, build) for name, build in _BUILDERS.items()}
