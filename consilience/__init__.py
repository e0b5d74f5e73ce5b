"""One decision from several classifiers, detectors or sensors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from consilience.core.readings import Readings
    from consilience.inference.files import read_network
    from consilience.inference.graph import Graph, compile
    from consilience.models.bayes import BayesFusion
    from consilience.models.belief import BeliefFusion
    from consilience.models.check import cross_check
    from consilience.models.crowds.rater_model import RaterModel
    from consilience.models.crowds.source import Crowd
    from consilience.models.data.inputs import table
    from consilience.models.data.training import Training
    from consilience.models.decision import decide
    from consilience.models.export import export
    from consilience.models.fuse import fuse
    from consilience.models.number import NumberFusion
    from consilience.models.plans.plan import Plan
    from consilience.models.shift.batches import ShiftWarning
    from consilience.models.sources.answer import Answer
    from consilience.models.sources.base import Source
    from consilience.models.sources.category import Category
    from consilience.models.sources.embedding import Embedding
    from consilience.models.sources.features import Features
    from consilience.models.sources.measurement import Measurement
    from consilience.models.sources.scores import Scores
    from consilience.models.storage.file import load, save
    from consilience.models.time.stream import Stream

__version__ = "0.3.0"
__all__ = [
    "Answer",
    "BayesFusion",
    "BeliefFusion",
    "Category",
    "Crowd",
    "Embedding",
    "Features",
    "Graph",
    "Measurement",
    "NumberFusion",
    "Plan",
    "RaterModel",
    "Readings",
    "Scores",
    "ShiftWarning",
    "Source",
    "Stream",
    "Training",
    "compile",
    "cross_check",
    "decide",
    "export",
    "fuse",
    "load",
    "read_network",
    "save",
    "table",
]

# Each name is imported on first use: scikit-learn and xarray take seconds to load.
_MODULES = {
    "Answer": "models.sources.answer",
    "BayesFusion": "models.bayes",
    "BeliefFusion": "models.belief",
    "Category": "models.sources.category",
    "Crowd": "models.crowds.source",
    "Embedding": "models.sources.embedding",
    "Features": "models.sources.features",
    "Graph": "inference.graph",
    "Measurement": "models.sources.measurement",
    "NumberFusion": "models.number",
    "RaterModel": "models.crowds.rater_model",
    "Plan": "models.plans.plan",
    "Readings": "core.readings",
    "Scores": "models.sources.scores",
    "ShiftWarning": "models.shift.batches",
    "Source": "models.sources.base",
    "Stream": "models.time.stream",
    "Training": "models.data.training",
    "compile": "inference.graph",
    "cross_check": "models.check",
    "decide": "models.decision",
    "export": "models.export",
    "fuse": "models.fuse",
    "load": "models.storage.file",
    "read_network": "inference.files",
    "save": "models.storage.file",
    "table": "models.data.inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'consilience' has no attribute {name!r}")
    return getattr(import_module(f"consilience.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
