"""The stored records of the shared classes. Sources, terms, crowds and time declare their own, beside their code.

Together they are the file format: a change to any needs a new version, and a migration.
"""

from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.records import RECORDS, Record, are_positions, stored, stored_estimator
from consilience.core.states import StateCoder
from consilience.evidence.estimation import Confusion
from consilience.evidence.options import Rule
from consilience.evidence.pipeline import Pipeline
from consilience.inference.graph import Graph
from consilience.inference.network import Network
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.fusion import Fusion
from consilience.models.model import FittedModel
from consilience.models.plans.plan import Plan
from consilience.models.plans.policy import Policy
from consilience.models.plans.prices import Prices
from consilience.models.registry import LAST_TERMS, TERMS
from consilience.models.terms.declaration import Declaration

__all__ = ["RECORDS"]


def _register_fusion(cls: type[Fusion]) -> None:
    learned = {"model": "model_", "training": "training_", "table": "table_"}
    stored_estimator(_fusion_fits, **learned, columns="n_features_in_", headers="feature_names_in_")(cls)
    plain = RECORDS[cls.__name__]

    def parts(fusion: Any) -> dict[str, Any]:
        found = plain.parts(fusion)
        if hasattr(found.get("structure"), "edges"):
            found["structure"] = Declaration.of(fusion.structure, fusion.latent_states)
        return found

    RECORDS[cls.__name__] = plain._replace(
        parts=parts, build=lambda parts: plain.build(parts)._adopt(parts["model"], parts["training"])
    )


def _fusion_fits(fusion: Fusion) -> bool:
    states = {at: len(source.states_) for at, source in enumerate(fusion.sources_.values()) if source.states_}
    return states == {at: len(prior.votes) for at, prior in fusion.training_.priors.items()}


def _model_parts(model: FittedModel) -> dict[str, Any]:
    """Return a model's stored parts. Each kind of term is stored under its own name."""
    parts = {field.name: getattr(model, field.name) for field in fields(model) if field.name != "terms"}
    return parts | {kind.name: None for kind in (*TERMS, *LAST_TERMS)} | {term.name: term for term in model.terms}


def _model(parts: dict[str, Any]) -> FittedModel:
    terms = [parts.pop(kind.name, None) for kind in (*TERMS, *LAST_TERMS)]
    return FittedModel(**parts, terms=tuple(term for term in terms if term is not None))


def _model_fits(model: FittedModel) -> bool:
    """Check that the shapes of the leaves, the terms and the chain match the sources' numbers of states."""
    sources = model.sources.values()
    scored = {at: subject.shares for at, subject in model.subjects.items()}
    sizes = [len(source.states_ or scored.get(at, model.classes)) for at, source in enumerate(sources)]
    is_classifier = [source.states_ is None for source in sources]
    leaves_fit = list(model.network.shape((0, *model.leaves))) == [len(model.classes), *sizes]
    parts = [*model.terms, *([model.chain] if model.chain else [])]
    return leaves_fit and model.trust.is_classifier.tolist() == is_classifier and all(p.suits(sizes) for p in parts)


def _of_other_nodes(model: FittedModel) -> list[Any]:
    return [source for at, source in enumerate(model.sources.values()) if at in model.subjects]


def _network_fits(network: Network) -> bool:
    in_order = all(0 <= parent < node for node, parents in enumerate(network.parents) for parent in parents)
    return in_order and all(table.shape == network.shape(network.family(n)) for n, table in enumerate(network.tables))


def _policy_fits(policy: Policy) -> bool:
    pairs = zip(policy.moves, policy.weights, strict=True)
    # Each regression has either an intercept alone or a weight for every feature.
    is_even = len({len(weights) for weights in policy.weights} - {1}) <= 1
    return is_even and all(
        are_positions(moves, len(policy.sets)) and weights.shape[1:] == moves.shape for moves, weights in pairs
    )


def _graph_parts(graph: Graph) -> dict[str, Any]:
    history: dict[str, Any] = {
        name: vars(graph)[name] for name in ("log_likelihoods_", "converged_") if name in vars(graph)
    }
    return {"network": graph.network, "latents": list(graph.latents), "max_states": graph.max_states, **history}


def _graph(parts: dict[str, Any]) -> Graph:
    graph = Graph(parts["network"], None, parts["max_states"], parts["latents"])
    if "converged_" in parts:
        graph.log_likelihoods_, graph.converged_ = parts["log_likelihoods_"], parts["converged_"]
    return graph


def _random_state(parts: dict[str, Any]) -> np.random.RandomState:
    rng = np.random.RandomState()
    rng.set_state(parts["state"])
    return rng


_register_fusion(BayesFusion)
_register_fusion(BeliefFusion)
stored("Network", _network_fits, **dict.fromkeys(("names", "states", "parents", "tables"), "nodes"))(Network)
stored(frame="classes")(Pipeline)
stored()(Rule)
stored(cost="classes classes", points="points 2", alone="sources")(Plan)
stored(fees="fees", covers="fees sources")(Prices)
stored("Policy", _policy_fits, sets="sets sources", moves="sets", weights="sets")(Policy)
_MODEL = dict.fromkeys((field.name for field in fields(FittedModel)), "") | {"sources": "sources", "classes": "classes"}
RECORDS["FittedModel"] = Record(FittedModel, _model_parts, _model, _MODEL, _model_fits, _of_other_nodes)
RECORDS["Graph"] = Record(Graph, _graph_parts, _graph, {"network": ""})
RECORDS["Confusion"] = Record(
    Confusion, lambda found: {"counts": found.counts}, lambda parts: Confusion(**parts), {"counts": "classes classes"}
)
RECORDS["StateCoder"] = Record(StateCoder, lambda coder: {"states": coder.states}, lambda parts: StateCoder(**parts))
RECORDS["DataFrame"] = Record(pd.DataFrame, lambda frame: frame.to_dict("split"), lambda parts: pd.DataFrame(**parts))
RECORDS["RandomState"] = Record(np.random.RandomState, lambda rng: {"state": rng.get_state()}, _random_state)
