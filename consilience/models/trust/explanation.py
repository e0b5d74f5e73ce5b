"""Explain each answer from the sources' messages: their support for it, their conflict, and the chance of faults."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace
from scipy.special import entr

from consilience.core.arrays import safe_log
from consilience.core.compiling import Kernels
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.trust.dependence import DependentSources
from consilience.models.trust.messages import log_sum_exp
from consilience.models.trust.parameters import Parameters, Term, Trust
from consilience.models.trust.reports import Reports

_KERNELS = Kernels("consilience.models.trust.explanation_kernels")
# NumPy makes about this many passes over the messages, and takes them in blocks of this many entries.
_WORK_OF_AN_ENTRY, _BLOCK_ENTRIES = 8, 2**18
# If a smaller fraction of a source's reports is related to the class, it is too weak to be a suspect.
LEAST_RELIABILITY = 0.05


class Sent(NamedTuple):
    """Untempered (rows, sources, classes) log `messages`, with the presence, exponents and prior that go with them.

    `present` and `nu` broadcast to (rows, sources), and `log_prior` to (rows, classes). A discrete source has only a
    few distinct messages. So `messages` may instead be a (messages, classes) table, which the (rows, sources) array
    `chosen` indexes.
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

    `others_i` is the posterior without source i. The contamination rate `allowance` is 0 where only one source is
    present, and `fault` is capped at 1.
    """
    rows, sources = sent.present.shape
    classes = sent.messages.shape[-1]
    table = sent.messages.reshape(-1, classes)
    nu = np.broadcast_to(sent.nu, (rows, sources))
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
    log_prior = np.broadcast_to(sent.log_prior, (rows, classes))
    block = max(1, _BLOCK_ENTRIES // (sources * classes))
    for start in range(0, rows, block):
        at = slice(start, start + block)
        part = Sent(table[chosen[at]], sent.present[at], nu[at], log_prior[at])
        conflict[at], support[at], fault[at] = _explain_block(part, trust, best[at], second[at])
    return conflict, support, fault


def _explain_block(sent: Sent, trust: Trust, best: Integers, second: Integers) -> tuple[Floats, Floats, Floats]:
    rows = np.arange(len(best))
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        first, runner_up = sent.messages[rows, :, best], sent.messages[rows, :, second]
        support = np.where(sent.present & (sent.nu > 0) & (first != runner_up), sent.nu * (first - runner_up), 0)
        conflict, fault = _conflict_and_fault(sent, trust)
    return conflict, support, fault


def _conflict_and_fault(sent: Sent, trust: Trust) -> tuple[Any, Any]:
    """Compute these two in the array API, since exported models need them."""
    xp = array_namespace(sent.messages)
    messages, present, nu, log_prior, _ = sent
    active = present & (nu > 0)
    others_count = xp.sum(xp.astype(active, nu.dtype), axis=1) - 1
    peak = xp.max(messages, axis=2, keepdims=True)
    scaled = messages - xp.where(peak > -xp.inf, peak, 0.0)
    # Zero messages (vetoes) are counted separately from the sum of logarithms, so that one source can be removed
    # exactly.
    vetoing = active[..., None] & (messages == -xp.inf)
    vetoes = xp.astype(vetoing, nu.dtype)
    terms = xp.where(active[..., None] & ~vetoing, nu[..., None] * scaled, 0.0)
    agreement = xp.max(xp.where(xp.sum(vetoes, axis=1) > 0, -xp.inf, xp.sum(terms, axis=1)), axis=1)
    conflict = xp.where(others_count > 0, 1 - xp.exp(agreement / others_count), 0.0)

    others = (log_prior + xp.sum(terms, axis=1))[:, None, :] - terms
    others = xp.where(xp.sum(vetoes, axis=1, keepdims=True) > vetoes, -xp.inf, others)
    peak = xp.max(others, axis=2)
    others, scaled = xp.exp(others - peak[..., None]), xp.exp(scaled)
    rate = trust.fault_rate
    allowance = xp.where(others_count[:, None] > 0, trust.allowance, 0.0)
    unrelated = rate * (scaled @ trust.class_shares) + (1 - rate) * allowance * (scaled @ trust.failure_shares)
    fault = unrelated * xp.sum(others, axis=2) / xp.sum(others * scaled, axis=2)
    # Where the other sources rule out every class, they give no evidence about this one.
    fault = xp.where(peak > -xp.inf, xp.where(fault < 1, fault, 1.0), rate)
    return conflict, xp.where(present & (rate + allowance > 0), fault, 0.0)


def faults_of(parameters: Parameters, reports: Reports, messages: Any, nu: Any) -> Any:
    """Return the (rows, sources) `fault` in the array API, from the arguments of `messages.combine`."""
    xp = array_namespace(messages)
    by_row = xp.permute_dims(messages, (1, 0, 2)), xp.matrix_transpose(reports.present), xp.matrix_transpose(nu)
    sent = Sent(*by_row, safe_log(parameters.prior))
    if (dependent := parameters.dependent) is None:
        fault = _conflict_and_fault(sent, parameters.trust)[1]
        return with_terms(fault, parameters.terms, reports.numbers, sent)
    sent, faults = with_dependent(sent, dependent, dependent.evidence(reports.by_source, nu))
    fault = _conflict_and_fault(sent, parameters.trust)[1]
    return xp.stack([faults.get(source, fault[:, source]) for source in range(len(reports.by_source))], axis=1)


def with_terms(fault: Any, terms: Sequence[Term], numbers: Mapping[int, Any], sent: Sent, folds: Any = None) -> Any:
    """Raise the (rows, sources) `fault` where a term finds a source's raw `numbers` unrelated to the others'."""
    for term in terms:
        if hasattr(term, "faults") and numbers:
            fault = 1 - (1 - fault) * (1 - term.faults(numbers, (sent.present & (sent.nu > 0)).mT, folds))
    return fault


def with_dependent(sent: Sent, dependent: DependentSources, evidence: Sequence[Any]) -> tuple[Sent, dict[int, Any]]:
    """Insert the messages of the dependent sources, given their leaves' `evidence`. Also return their faults.

    The message of such a source is the ratio of the posterior with it to the posterior without it.
    """
    xp = array_namespace(sent.nu)
    nu = xp.matrix_transpose(xp.where(sent.present, sent.nu, 0.0))
    has_others = xp.sum(xp.astype(nu > 0, nu.dtype), axis=0) > 1
    messages = [sent.messages[:, source, :] for source in range(nu.shape[0])]
    exponents = [nu[source, :] for source in range(nu.shape[0])]
    independent = sent.log_prior
    for source in sorted(set(range(nu.shape[0])).difference(dependent.sources)):
        independent = independent + nu[source, :, None] * xp.where(nu[source, :, None] > 0, messages[source], 0.0)
    leaves = dependent.tempered(evidence, nu)
    together = dependent.log_message(leaves)
    log_prior = sent.log_prior + together
    faults = {}
    for at, (source, leaf) in enumerate(zip(dependent.sources, dependent.leaves, strict=True)):
        choices = 0 * leaves[at], safe_log(evidence[at] @ leaf.table), safe_log(leaf.at_fault(evidence[at], has_others))
        without, with_report, faulty = (
            dependent.log_message([*leaves[:at], own, *leaves[at + 1 :]]) for own in choices
        )
        others = xp.where(independent > -xp.inf, independent, -1e30)
        fault = xp.exp(log_sum_exp(others + faulty, axis=1) - log_sum_exp(others + with_report, axis=1))
        faults[source] = xp.where(sent.present[:, source], xp.clip(fault, max=1.0), 0.0)
        # This ratio already includes the exponent.
        messages[source], exponents[source] = together - without, xp.astype(nu[source, :] > 0, nu.dtype)
        # Adjust the prior so that dividing out any one message leaves exactly the posterior without that source.
        log_prior = log_prior - messages[source]
    return Sent(xp.stack(messages, axis=1), sent.present, xp.stack(exponents, axis=1), log_prior), faults


def doubt(fault: Floats, trust: Trust) -> Floats:
    """Rescale each source's `fault` (sources last), so that its prior value maps to 0 and certainty to 1."""
    working = (1 - trust.fault_rate) * (1 - trust.allowance)
    return np.where(working > LEAST_RELIABILITY, 1 - (1 - fault) / np.where(working > 0, working, 1), 0)
