"""The worked cases in ../shared/cases, most of which come from other programs or from published tables."""

import json
from pathlib import Path

import numpy as np
import pytest

from consilience import evidence as ev
from consilience.evidence.options import RULES

PATH = Path(__file__).parents[3] / "shared" / "cases" / "belief-functions.json"
ABSENT = [pytest.param(None, marks=pytest.mark.skip(reason="the cases are not in ../shared/cases"))]
CASES = [pytest.param(c, id=c["id"]) for c in json.loads(PATH.read_text())["cases"]] if PATH.exists() else ABSENT

FUNCTIONS = "belief", "plausibility", "commonality", "implicability"
OPERATIONS = {
    "set_functions": lambda m, sets: [[getattr(m, name)(own) for own in sets] for name in FUNCTIONS],
    "betp": ev.Mass.pignistic,
    "betp_top_k": lambda m, k: ev.top(m, k),
    "pl_top_k": lambda m, k: ev.top(m, k, by="plausibility"),
    "inverse_pignistic": lambda p: ev.from_probabilities(p),
    "consonant_ratio": lambda p: ev.from_probabilities(p, construction="ratio"),
    "consonant_cumulative": lambda p: ev.from_probabilities(p, construction="cumulative"),
    "dediscount": ev.undiscount,
    "contextual_discount_relevance": ev.contextual_relevance,
    "fit_contextual": lambda ms, **options: list(ev.fit_contextual(ms, **options).values()),
    "sincerity_estimate": lambda c, method: [*c.sincerity(method), 1 - sum(c.sincerity(method))],
    "precision": lambda c: c.precision,
    "recall": lambda c: c.recall,
    "confusion_correct": lambda p, c, **options: c.correct(p, **options),
    "expected_utility_bounds": lambda m, utility: ev.expected_utility(m, utility)[["lower", "upper"]].to_dataarray(),
}


def run(operation, arguments):
    options = dict(arguments)
    frame = range(options.pop("n", 0))

    def mass(pairs):
        return ev.Mass({tuple(own): value for own, value in pairs}, frame)

    readers = {"m": mass, "ms": lambda masses: list(map(mass, masses)), "p": list, "C": ev.Confusion}
    given = [read(options.pop(name)) for name, read in readers.items() if name in options]
    if "contexts" in options:
        options["contexts"] = {tuple(own): beta for own, beta in options["contexts"]}
    if operation in RULES:
        return ev.combine(*given, operation, **options)
    return (OPERATIONS.get(operation) or getattr(ev, operation, None) or getattr(ev.Mass, operation))(*given, **options)


@pytest.mark.parametrize("case", CASES)
def test_worked_case(case):
    expected, tolerance = case["expected"], case.get("tol", 0)
    if "error" in expected:
        with pytest.raises(ValueError, match=expected["error"].removesuffix("_input").replace("_", " ")):
            run(case["op"], case["args"])
    elif "value" in expected:
        np.testing.assert_allclose(run(case["op"], case["args"]), expected["value"], rtol=0, atol=tolerance)
    else:
        answer, wanted = run(case["op"], case["args"]), {frozenset(own): value for own, value in expected["by_set"]}
        found, unlisted = (answer.focal, 0) if isinstance(answer, ev.Mass) else (answer, 1)
        for own in {*found, *wanted}:
            assert found.get(own, unlisted) == pytest.approx(wanted.get(own, unlisted), abs=tolerance), own
