"""Say who drove and who disputed each answer, from the messages that the sources send about the class."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from consilience.core.compiling import Kernels
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.trust.numbers import Trust

_KERNELS = Kernels("consilience.models.trust.explanation_kernels")
# NumPy passes over each entry of each message about this often, and takes rows so many at a time as have this many.
_WORK_OF_AN_ENTRY, _BLOCK_ENTRIES = 8, 2**18
_LOWEST = -1e308
# A source that is related to the class in fewer of its reports than this says too little to be contradicted.
_WORTH_DISPUTING = 0.05


class Sent(NamedTuple):
    """(rows, sources, classes) untempered log `messages`, and what broadcasts to (rows, sources) or (rows, classes).

    Sources of states send the same few messages again and again. So if the (rows, sources) array `chosen` is given,
    `messages` is a table with one message a row, from which it picks.
    """

    messages: Floats
    present: Booleans
    nu: Floats
    log_prior: Floats
    chosen: Integers | None = None


def rank(probability: Floats) -> tuple[Integers, Integers, Floats]:
    """Return each row's most probable class, its runner-up and its entropy. Ties go to the earlier class."""
    if kernels := _KERNELS.for_work(probability.size):
        (best, second), entropy = np.empty((2, len(probability)), dtype=np.intp), np.empty(len(probability))
        kernels.rank(probability, best, second, entropy)
        return best, second, entropy
    order = np.argsort(-probability, axis=1, kind="stable")
    return order[:, 0], order[:, 1], np.maximum(entr(probability).sum(axis=1), 0)


def explain(sent: Sent, trust: Trust, best: Integers, second: Integers) -> tuple[Floats, Floats, Floats]:
    """Return `conflict` (rows,), and `support` and `fault` (rows, sources).

    Over the n sources that are present with nu > 0, with d the `best` class and r the `second`:

        support_i = nu_i * (log m_i[d] - log m_i[r])
        conflict  = 1 - (max_c prod_i (m_i[c] / max m_i) ** nu_i) ** (1 / (n - 1))
        fault_i   = (fault_rate_i * shares @ m_i + (1 - fault_rate_i) * allowance_i * failures @ m_i) / (others_i @ m_i)

    `others_i` is the posterior without source i. The allowance is 0 for a source that is alone, and `fault` is cut
    off at 1.
    """
    (rows, sources), classes = sent.present.shape, sent.messages.shape[-1]
    table, nu = sent.messages.reshape(-1, classes), np.broadcast_to(sent.nu, (rows, sources))
    chosen = np.arange(rows * sources, dtype=np.int32).reshape(rows, sources) if sent.chosen is None else sent.chosen
    conflict, support, fault = np.empty(rows), np.empty((rows, sources)), np.empty((rows, sources))
    if kernels := _KERNELS.for_work(_WORK_OF_AN_ENTRY * rows * sources * classes):
        given = map(np.ascontiguousarray, (table, chosen.T, sent.present.T, nu.T))
        known = (
            trust.fault_rate,
            trust.allowance,
            trust.class_shares,
            trust.failure_shares,
            np.array(sent.log_prior, order="C", ndmin=2),
        )
        if kernels.explain(*given, *known, best, second, conflict, support, fault):
            return conflict, support, fault
    log_prior, block = np.broadcast_to(sent.log_prior, (rows, classes)), max(1, _BLOCK_ENTRIES // (sources * classes))
    for start in range(0, rows, block):
        at = slice(start, start + block)
        part = Sent(table[chosen[at]], sent.present[at], nu[at], log_prior[at])
        conflict[at], support[at], fault[at] = _explain_block(part, trust, best[at], second[at])
    return conflict, support, fault


def _explain_block(sent: Sent, trust: Trust, best: Integers, second: Integers) -> tuple[Floats, Floats, Floats]:
    messages, present, nu, log_prior, _ = sent
    rows, voiced = np.arange(len(present)), present & (nu > 0)
    company = voiced.sum(axis=1) - 1
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        first, runner_up = messages[rows, :, best], messages[rows, :, second]
        support = np.where(voiced & (first != runner_up), nu * (first - runner_up), 0)
        scaled = messages - messages.max(axis=2, keepdims=True, initial=_LOWEST)
        # Zeros are counted apart from the sum of logarithms, so that one source can be taken out again exactly.
        vetoes = voiced[..., None] & np.isneginf(messages)
        terms = np.where(voiced[..., None] & ~vetoes, nu[..., None] * scaled, 0)
        agreement = np.where(vetoes.any(axis=1), -np.inf, terms.sum(axis=1)).max(axis=1)
        conflict = np.where(company > 0, 1 - np.exp(agreement / company), 0)

        others = (log_prior + terms.sum(axis=1))[:, None] - terms
        others[vetoes.sum(axis=1, keepdims=True) > vetoes] = -np.inf
        peak = others.max(axis=2)
        others, scaled = np.exp(others - peak[..., None]), np.exp(scaled)
        rate, allowance = trust.fault_rate, trust.allowance * (company > 0)[:, None]
        unrelated = rate * (scaled @ trust.class_shares) + (1 - rate) * allowance * (scaled @ trust.failure_shares)
        fault = np.minimum(unrelated * others.sum(axis=2) / (others * scaled).sum(axis=2), 1)
    # Where the others contradict each other, they say nothing of this source.
    return conflict, support, np.where(present & (rate + allowance > 0), np.where(peak > _LOWEST, fault, rate), 0)


def doubt(fault: Floats, trust: Trust) -> Floats:
    """Return how far each source's `fault`, on the last axis, has risen from its usual value towards 1."""
    sound = (1 - trust.fault_rate) * (1 - trust.allowance)
    return np.where(sound > _WORTH_DISPUTING, 1 - (1 - fault) / np.where(sound > 0, sound, 1), 0)
