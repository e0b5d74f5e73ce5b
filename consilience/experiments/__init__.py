"""Evaluate fusions: cross-validation, robustness to failing sources, HTML reports and the published protocols."""

from consilience.experiments.grid import run_grid
from consilience.experiments.lazy import infer_lazily
from consilience.experiments.metrics import by_class, measure, paired_differences, spread
from consilience.experiments.number_report import evaluate_numbers
from consilience.experiments.protocols import buonanno, compare_approximations, compare_rules, coquin
from consilience.experiments.rater_report import evaluate_raters
from consilience.experiments.report import evaluate
from consilience.experiments.sweeps import sweep
from consilience.experiments.timelines import timeline
from consilience.experiments.validation import cross_validate

__all__ = [
    "buonanno",
    "by_class",
    "compare_approximations",
    "compare_rules",
    "coquin",
    "cross_validate",
    "evaluate",
    "evaluate_numbers",
    "evaluate_raters",
    "infer_lazily",
    "measure",
    "paired_differences",
    "run_grid",
    "spread",
    "sweep",
    "timeline",
]
