"""What is stored of each class. This is the file format: a change here needs a new version, and a migration."""

from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.states import StateCoder
from consilience.evidence.estimation import Confusion
from consilience.evidence.options import Rule
from consilience.evidence.pipeline import Pipeline
from consilience.inference.graph import Graph
from consilience.inference.network import Network
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.crowds.panel import Panel
from consilience.models.engines.monitor import StreamState
from consilience.models.fusion import Fusion
from consilience.models.learning.rows import TrainingRows
from consilience.models.learning.state import Settings, TrainingState
from consilience.models.learning.structure import edges_and_latents
from consilience.models.learning.tables import TablePrior
from consilience.models.model import FittedModel
from consilience.models.plans.plan import Plan
from consilience.models.plans.policy import Policy
from consilience.models.plans.prices import Prices
from consilience.models.sequences.chain import Chain
from consilience.models.sources.answer import Answer
from consilience.models.sources.category import Category
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.crowd import Crowd
from consilience.models.sources.embedding import Embedding, Likeness
from consilience.models.sources.features import Features, Form, Trained
from consilience.models.sources.measurement import Measurement
from consilience.models.sources.ranges import Range
from consilience.models.sources.scores import Scores
from consilience.models.storage.codec import Record
from consilience.models.stream import Stream
from consilience.models.trust.corrections import BeliefRule
from consilience.models.trust.joint import JointTerm
from consilience.models.trust.numbers import Trust
from consilience.models.trust.reports import Likelihoods, States


def value(cls: type, parts: str) -> Record:
    """A frozen record, which is stored whole. A part that an earlier format lacked takes its default."""
    names = parts.split()
    assert names == [field.name for field in fields(cls)], f"The schema of {cls.__name__} lacks a field."
    return Record(cls, lambda stored: {name: getattr(stored, name) for name in names}, lambda parts: cls(**parts))


def estimator(cls: type, settings: str, **learned: str) -> Record:
    """Its settings and, once it is fitted, each `learned` part from the attribute that is named for it."""
    attributes = {name: name for name in settings.split()} | learned

    def build(parts: dict[str, Any]) -> Any:
        built = cls(**{name: parts[name] for name in settings.split() if name in parts})
        vars(built).update({attribute: parts[name] for name, attribute in learned.items() if name in parts})
        return built

    return Record(cls, lambda stored: {n: vars(stored)[a] for n, a in attributes.items() if a in vars(stored)}, build)


def _fusion(cls: type[Fusion], settings: str) -> Record:
    learned = {"model": "model_", "training": "training_", "table": "table_"}
    plain = estimator(cls, settings, **learned, columns="n_features_in_", headers="feature_names_in_")

    def parts(fusion: Any) -> dict[str, Any]:
        stored = plain.parts(fusion)
        if hasattr(stored.get("structure"), "edges"):
            stored["structure"], stored["latent_states"] = edges_and_latents(fusion.structure, fusion.latent_states)
        return stored

    return Record(cls, parts, lambda parts: plain.build(parts).adopt(parts["model"], parts["training"]))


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


_TRAINED = value(Trained, "classifier medians classes counts form")


def _trained_parts(trained: Trained) -> dict[str, Any]:
    return _TRAINED.parts(trained) | ({} if trained.classifier is None else {"probe": trained.probe()})


def _trained(parts: dict[str, Any]) -> Trained:
    """scikit-learn promises nothing across its versions, so a classifier must show that it still answers as it did."""
    probe = parts.pop("probe", None)
    trained = _TRAINED.build(parts)
    if probe is not None and not np.allclose(trained.probe(), probe, rtol=1e-5, atol=1e-8, equal_nan=True):
        raise ValueError(f"its {type(trained.classifier).__name__} no longer gives the answers that it gave when saved")
    return trained


def _random_state(parts: dict[str, Any]) -> np.random.RandomState:
    rng = np.random.RandomState()
    rng.set_state(parts["state"])
    return rng


def _embedding_parts(source: Embedding) -> dict[str, Any]:
    return RECORDS["Features"].parts(source) | _LIKENESS.parts(source)


def _embedding(parts: dict[str, Any]) -> Embedding:
    source = _LIKENESS.build(parts)
    vars(source).update(vars(RECORDS["Features"].build(parts)))
    return source


_LIKENESS = estimator(Embedding, "", likeness="_likeness")
_DISCRIMINANT = "n_features_in classes log_prior mean scale coef intercept width dual weights rooted reach"

RECORDS: dict[str, Record] = {
    "BayesFusion": _fusion(
        BayesFusion, "sources structure latent_states prior nu fault_rate calibrate robustness joint random_state"
    ),
    "BeliefFusion": _fusion(
        BeliefFusion,
        "sources rule alpha delta lam correction calibrate construction approximation k budget prior random_state",
    ),
    "Graph": Record(Graph, _graph_parts, _graph),
    # The fitted model
    "FittedModel": value(FittedModel, "sources classes network trust joint belief reader chain"),
    "Network": value(Network, "names states parents tables"),
    "Trust": value(
        Trust,
        "class_shares failure_shares alarm is_classifier fault_rate floor bias sharpness sharpness_alone class_shift "
        "class_shift_alone allowance nu_all nu_few nu_alone overlap_with overlap overlap_spread",
    ),
    "JointTerm": value(JointTerm, "descriptions expected folds weights biases"),
    "BeliefRule": value(
        BeliefRule, "pipeline sharpness reliability confusions confusion_beta contexts calibration tempers_prior"
    ),
    "Pipeline": value(Pipeline, "frame construction approximation k rule"),
    "Rule": value(Rule, "name alpha delta lam"),
    "Confusion": Record(Confusion, lambda stored: {"counts": stored.counts}, lambda parts: Confusion(parts["counts"])),
    "Chain": value(
        Chain,
        "prior transitions persistence novelty reliance blind_reliance health_prior health_transitions "
        "health_persistence steadiness response suspicion repeats repeat_rows run_stages ignored_below trusted_above "
        "interval dated",
    ),
    "Stream": Record(
        Stream,
        lambda stream: {"model": stream.model, "memories": stream.states},
        lambda parts: Stream(parts["model"], parts["memories"]),
    ),
    "StreamState": value(StreamState, "belief health evidence run marks time"),
    # Its sources
    "Category": estimator(
        Category,
        "states pseudo_count smoothing",
        state_names="states_",
        seen="_coder",
        silent="silent_",
        abstentions="_abstentions",
    ),
    "Answer": estimator(Answer, "", state_names="states_", answers="answers_", edges="edges_"),
    "Range": value(Range, "low high reach"),
    "Crowd": estimator(
        Crowd,
        "pseudo_count",
        **{
            n: f"{n}_" for n in ("raters", "answers", "most_raters", "panel", "prevalence", "correlation", "repetition")
        },
        **{n: f"_{n}" for n in ("classes", "abstentions", "hedged", "hedged_prior")},
    ),
    "Panel": value(Panel, "typical_hits typical_errors odds right wrong cells counts rules"),
    "DataFrame": Record(pd.DataFrame, lambda frame: frame.to_dict("split"), lambda parts: pd.DataFrame(**parts)),
    "StateCoder": Record(StateCoder, lambda coder: {"states": coder.states}, lambda parts: StateCoder(parts["states"])),
    "Measurement": estimator(
        Measurement,
        "levels quantiser cap pseudo_count smoothing",
        state_names="states_",
        edges="edges_",
        medians="_medians",
        fine="fine_",
        range="range_",
    ),
    "Scores": estimator(
        Scores, "kind positive prior", shares="prior_", classes="_classes", scored="_known", detected="_positive"
    ),
    "Features": estimator(
        Features,
        "estimator",
        trained="_final",
        range="range_",
        takes_gaps="_takes_gaps",
        fields="_fields",
        class_count="_class_count",
        width="_width",
        hashes="_seen",
        held_out="_seen_reports",
    ),
    "Embedding": Record(Embedding, _embedding_parts, _embedding),
    "Likeness": value(Likeness, "landmarks width dual slope intercept least"),
    "Form": value(Form, "fields types example sparse"),
    "Trained": Record(Trained, _trained_parts, _trained),
    "KernelDiscriminant": estimator(
        KernelDiscriminant,
        "landmarks random_state",
        vectors="landmarks_",
        **{n: f"{n}_" for n in _DISCRIMINANT.split()},
    ),
    # Plans
    "Plan": value(Plan, "model prices cost policy expected_spent expected_accuracy points alone"),
    "Prices": value(Prices, "fees covers"),
    "Policy": value(Policy, "sets moves weights"),
    # The training state
    "TrainingState": value(TrainingState, "rows priors settings class_shares expected_faults"),
    "TrainingRows": value(
        TrainingRows, "class_counts counts rows_seen reports labels folds weights stands_for digests"
    ),
    "States": value(States, "values"),
    "Likelihoods": value(Likelihoods, "values"),
    "TablePrior": value(TablePrior, "votes pseudo_count smoothing ordered fine graded_levels silent borrowed nu"),
    "Settings": value(Settings, "nu fault_rate calibrate robustness order seed changed joint"),
    "RandomState": Record(np.random.RandomState, lambda rng: {"state": rng.get_state()}, _random_state),
}
