"""Every combination rule written out set by set from its definition, on dictionaries of frozensets."""

from collections import Counter
from itertools import chain, combinations, product
from math import log, prod

import numpy as np


def subsets(frame):
    return [frozenset(part) for part in chain(*(combinations(frame, size) for size in range(len(frame) + 1)))]


def random_mass(rng, frame, sets=4, also=()):
    chosen = [
        frozenset(rng.choice(frame, rng.integers(1, len(frame) + 1), replace=False).tolist()) for _ in range(sets)
    ]
    chosen = list(dict.fromkeys([*chosen, *also]))
    return dict(zip(chosen, rng.dirichlet(np.ones(len(chosen))), strict=True))


def plain(masses, frame, rule, alpha=None, delta="min", lam=None):
    frame, out, count = frozenset(frame), Counter(), len(masses)
    if count == 1:
        return masses[0]
    if rule in ("average", "murphy"):
        mean = {own: sum(mass.get(own, 0) for mass in masses) / count for own in set().union(*masses)}
        return mean if rule == "average" else plain([mean] * count, frame, "dempster")
    if rule == "florea":
        both, either = plain(masses, frame, "conjunctive"), plain(masses, frame, "disjunctive")
        k = both.pop(frozenset(), 0)
        gamma = (1 - k) / (1 - k + k * k) if lam is None else log((1 + lam) / (k + lam)) / log((1 + lam) / lam)
        return {own: gamma * both[own] + (1 - (1 - k) * gamma) * either[own] for own in {*both, *either}}
    if rule == "bold":
        turned = [{frame - own: value for own, value in mass.items()} for mass in masses]
        return {frame - own: value for own, value in plain(turned, frame, "cautious").items()}
    if rule == "cautious":
        every = subsets(frame)

        def weight(mass, a):
            return prod(sum(v for c, v in mass.items() if c >= b) ** -((-1) ** len(b - a)) for b in every if b >= a)

        least = {a: min(weight(mass, a) for mass in masses) for a in every if a != frame}
        q = {b: prod(w for a, w in least.items() if not b <= a) for b in every}
        return {a: sum((-1) ** len(b - a) * q[b] for b in every if b >= a) for a in every}

    for chosen in product(*(mass.items() for mass in masses)):
        ys, xs = zip(*chosen, strict=True)
        p, common, union = prod(xs), frozenset.intersection(*ys), frozenset.union(*ys)
        if rule == "disjunctive" or (not common and rule in ("dubois_prade", "mixed")):
            out[union] += p
        elif common and rule in ("mixed", "mdpcr"):
            d = 1 - len(common) / (min(map(len, ys)) if delta == "min" else len(union))
            out[union] += d * p
            out[common] += (1 - d) * p
        elif common or rule == "conjunctive":
            out[common] += p
        elif rule == "yager":
            out[frame] += p
        elif rule == "pcr5":
            g = {y: prod(x for other, x in chosen if other == y) for y in ys}
            out.update({y: p * value / sum(g.values()) for y, value in g.items()})
        elif rule != "dempster":
            variant = {"pcr6": 1, "dpcr": "pairwise", "mdpcr": "per_source"}[rule] if alpha is None else alpha
            a = [sum(bool(ys[s] & ys[t]) for t in range(count) if t != s) for s in range(count)]
            h = np.multiply(xs, a if variant == "per_source" else 1)
            back = sum(a) / (count * (count - 1)) if isinstance(variant, str) else variant
            out[union] += (1 - back) * p
            for y, claim in zip(ys, h, strict=True):
                out[y] += back * p * claim / h.sum() if back else 0
    return {own: value / sum(out.values()) for own, value in out.items()} if rule == "dempster" else out


VARIANTS = [
    *((rule, {}) for rule in ["conjunctive", "dempster", "yager", "disjunctive", "dubois_prade", "florea", "mixed"]),
    *((rule, {}) for rule in ["pcr5", "pcr6", "dpcr", "mdpcr", "average", "murphy", "cautious", "bold"]),
    ("florea", {"lam": 0.4}),
    ("mixed", {"delta": "jaccard"}),
    ("dpcr", {"alpha": 0.7}),
    ("dpcr", {"alpha": "per_source"}),
    ("mdpcr", {"alpha": "pairwise", "delta": "jaccard"}),
]
