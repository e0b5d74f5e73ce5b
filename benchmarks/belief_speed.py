"""The speed of DPCR against other libraries' rules: 72 classes, and 3 consonant sources of 10 focal sets.

Our time includes building the masses from scores. The peers' does not.
"""

from functools import partial, reduce

import evidencelib
import numpy as np
import pybelief
from reporting import against, one_core_seconds, table
from speed import score_rows

import consilience as cs
from consilience import evidence as ev

ROWS = 20_000


def stacked_scores(classes, rows):
    return np.stack(list(score_rows(classes, 3, rows, np.random.default_rng(0))[0].values()), axis=1)


def peer_rates(scores):
    names = [f"c{label}" for label in range(scores.shape[2])]
    rows = [[ev.summation(ev.from_probabilities(p, names)).focal for p in row] for row in scores[:100]]
    plain = [[pybelief.MassFunction(names, named_focal_elements=focal) for focal in row] for row in rows]
    frame = evidencelib.Frame.dst(names)
    symbolic = [[frame.mass({"|".join(own): m for own, m in focal.items()}) for focal in row] for row in rows[:10]]
    peers = {
        "pybelief's Dempster": lambda: [
            reduce(pybelief.MassFunction.combine_dempster, row).pignistic() for row in plain
        ],
        "evidencelib's PCR6": lambda: [row[0].pcr6(*row[1:]).pignistic() for row in symbolic],
    }
    rates = {}
    for (peer, call), rule in zip(peers.items(), ["dempster", "pcr6"], strict=True):
        theirs = [[answer[name] for name in names] for answer in call()]
        np.testing.assert_allclose(
            ev.combine_scores(scores[: len(theirs)], rule=rule)["probability"], theirs, atol=1e-9
        )
        rates[peer] = len(theirs) / one_core_seconds(call)
    return rates


def tables(data):
    scores = stacked_scores(72, ROWS)
    rates, (X, y) = peer_rates(scores), score_rows(72, 3, ROWS, np.random.default_rng(1))
    calls = {
        "`combine_scores`": partial(ev.combine_scores, scores, rule="dpcr"),
        "`BeliefFusion.published().predict_proba`": partial(cs.BeliefFusion.published().fit(X, y).predict_proba, X),
        "`BeliefFusion().predict_proba`": partial(cs.BeliefFusion().fit(X, y).predict_proba, X),
    }
    rows = {label: against(call, ROWS, rates) for label, call in calls.items()}
    for classes in (500, 2000):
        call = partial(ev.combine_scores, stacked_scores(classes, 2000))
        rows[f"`combine_scores` on {classes:,} classes"] = against(call, 2000, {})
    yield "belief speed", table(rows, "Call")
