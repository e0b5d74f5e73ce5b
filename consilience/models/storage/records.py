"""What is stored of each class. This is the file format: a change here needs a new version, and a migration."""

from typing import Any

import numpy as np

from consilience.core.states import StateCoder
from consilience.evidence.estimation import Confusion
from consilience.evidence.options import Rule
from consilience.evidence.pipeline import Pipeline
from consilience.inference.graph import Graph
from consilience.inference.network import Network
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.compiled import CompiledFusion
from consilience.models.opinions import Corrector
from consilience.models.sources.category import Category
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.features import Features, Trained
from consilience.models.sources.measurement import Measurement
from consilience.models.sources.scores import Scores
from consilience.models.storage.codec import Record
from consilience.models.structure import edges_and_latents
from consilience.models.trust.experience import Experience
from consilience.models.trust.learning import Settings
from consilience.models.trust.memory import Memory
from consilience.models.trust.model import Overlap, Trust
from consilience.models.trust.tables import TablePrior

_FUSION = (
    "sources prior calibrate random_state sources_ classes_ prior_ n_features_in_ feature_names_in_ table_ "
    "reader_ _experience"
)


def _plain(cls: type, attributes: str) -> Record:
    """Store some attributes, or as many of them as the object has: one that is not fitted has only its settings."""
    names = attributes.split()

    def build(parts: dict[str, Any]) -> Any:
        built: Any = object.__new__(cls)
        vars(built).update({name: parts[name] for name in names if name in parts})
        return built

    return Record(cls, lambda value: {name: vars(value)[name] for name in names if name in vars(value)}, build)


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


_BAYES = _plain(BayesFusion, f"{_FUSION} structure latent_states nu fault_rate robustness nu_ fault_rate_ graph_")


def _bayes_parts(fusion: BayesFusion) -> dict[str, Any]:
    parts = _BAYES.parts(fusion) | {"trust": fusion._compiled.trust}
    if hasattr(fusion.structure, "edges"):
        parts["structure"], parts["latent_states"] = edges_and_latents(fusion.structure, fusion.latent_states)
    return parts


def _bayes(parts: dict[str, Any]) -> BayesFusion:
    fusion = _BAYES.build(parts)
    fusion._compiled = CompiledFusion(fusion.graph_, fusion.classes_, fusion.prior_, fusion.sources_, parts["trust"])
    return fusion


_TRAINED = _plain(Trained, "classifier medians classes counts")


def _probe(trained: Trained) -> Any:
    """Score a few made-up rows around the training medians."""
    centre = np.zeros(trained.classifier.n_features_in_) if trained.medians is None else trained.medians
    turns = np.arange(8)[:, None] * (1 + np.arange(len(centre)))
    return trained.ratios(centre * (1 + np.sin(turns) / 2))


def _trained_parts(trained: Trained) -> dict[str, Any]:
    return _TRAINED.parts(trained) | ({} if trained.classifier is None else {"probe": _probe(trained)})


def _trained(parts: dict[str, Any]) -> Trained:
    """scikit-learn promises nothing across its versions, so a classifier must show that it still answers as it did."""
    trained = _TRAINED.build(parts)
    if "probe" in parts and not np.allclose(_probe(trained), parts["probe"], rtol=1e-5, atol=1e-8, equal_nan=True):
        raise ValueError(f"its {type(trained.classifier).__name__} no longer gives the answers that it gave when saved")
    return trained


RECORDS = {
    "BayesFusion": Record(BayesFusion, _bayes_parts, _bayes),
    "BeliefFusion": _plain(
        BeliefFusion,
        f"{_FUSION} rule alpha delta lam correction construction approximation k budget "
        "rule_ confusion_corrected_ _pipeline _corrector",
    ),
    "Graph": Record(Graph, _graph_parts, _graph),
    "Network": _plain(Network, "names states parents tables"),
    "Category": _plain(Category, "states pseudo_count smoothing states_ _coder"),
    "StateCoder": Record(StateCoder, lambda coder: {"states": coder.states}, lambda parts: StateCoder(parts["states"])),
    "Measurement": _plain(Measurement, "levels quantiser cap pseudo_count smoothing states_ edges_ _medians"),
    "Scores": _plain(Scores, "kind positive prior prior_ _classes _known _positive"),
    "Features": _plain(Features, "estimator _final _takes_gaps _fields _class_count _width _seen _seen_reports"),
    "Trained": Record(Trained, _trained_parts, _trained),
    "KernelDiscriminant": _plain(
        KernelDiscriminant,
        "landmarks random_state n_features_in_ classes_ log_prior_ mean_ scale_ coef_ intercept_ landmarks_ width_ "
        "dual_ weights_ rooted_ reach_",
    ),
    "Experience": _plain(Experience, "memory priors settings mix expected_faults trust"),
    "Memory": _plain(Memory, "class_counts counts rows_seen reports labels folds weights shares digests"),
    "TablePrior": _plain(TablePrior, "votes pseudo_count smoothing ordered"),
    "Settings": _plain(Settings, "nu fault_rate calibrate robustness order seed changed"),
    "Trust": _plain(
        Trust,
        "mix fault_rate floor bias sharpness_alone sharpness allowance confusion_alone confusion nu_all nu_few "
        "nu_alone overlap",
    ),
    "Overlap": _plain(Overlap, "bounds others shares spread"),
    "Pipeline": _plain(Pipeline, "frame construction approximation k rule"),
    "Rule": _plain(Rule, "name alpha delta lam"),
    "Corrector": _plain(Corrector, "prior sharpness relative reliability confusions confusion_beta contexts"),
    "Confusion": _plain(Confusion, "counts"),
    "RandomState": Record(
        np.random.RandomState, lambda rng: {"state": rng.get_state()}, lambda parts: _random_state(parts["state"])
    ),
}


def _random_state(state: Any) -> np.random.RandomState:
    rng = np.random.RandomState()
    rng.set_state(state)
    return rng
