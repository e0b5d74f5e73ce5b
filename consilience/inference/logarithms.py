"""Run a plan in NumPy, in log space, so that no product underflows and a zero is -inf.

A message is an array with one axis for each node of its scope, and a last axis for the rows. That axis has length 1 if
the message is the same in all rows.
"""

import numpy as np

from consilience.core.numerics import LOWEST_LOG, Booleans, Floats, log_of
from consilience.inference.network import Scope
from consilience.inference.plan import Observations, Plan, exponents_of
from consilience.inference.schedule import Lookup, Message, SoftEntry, SumProduct

# Rows are processed in blocks, sized so that all messages together hold about this many values.
_BLOCK_VALUES = 2**21


class LogarithmRun:
    """The NumPy implementation of `layout.CompiledRun`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._entries = Entries(plan)
        self._cliques: dict[SumProduct, tuple[Scope, tuple[int, ...], list[Floats]]] = {}

    def run(self, observed: Observations, nu: Floats, out: Floats, impossible: Booleans) -> None:
        """Fill `out`, and mark the `impossible` rows. An undefined distribution is left as NaN."""
        block = max(1, _BLOCK_VALUES // max(self._plan.cost, 1))
        for start in range(0, len(out), block):
            rows = slice(start, start + block)
            self._run_block(observed.take(rows), exponents_of(nu, rows), out[rows], impossible[rows])

    def _run_block(self, observed: Observations, nu: Floats, out: Floats, impossible: Booleans) -> None:
        sent: dict[Message, Floats] = {}
        for message in self._plan.messages:
            if isinstance(message, SumProduct):
                sent[message] = self._sum_product(message, sent)
            else:
                logs = self._entries.logs(message, observed, nu)
                sent[message] = np.ascontiguousarray(logs.T).reshape(*self._plan.network.shape(message.scope), -1)
        for answer in self._plan.answers:
            values = sent[answer.message].reshape(-1, sent[answer.message].shape[-1])
            if answer.normalised:
                values = values.copy()
                _exponentiate(values)
                total = values.sum(axis=0)
                impossible |= total == 0
                values /= np.where(total > 0, total, np.nan)
            out[:, answer.columns] = values.T

    def _sum_product(self, message: SumProduct, sent: dict[Message, Floats]) -> Floats:
        if message not in self._cliques:
            network = self._plan.network
            order = (*(node for node in message.over if node not in message.scope), *message.scope)
            tables = [_aligned(log_of(network.tables[n])[..., None], network.family(n), order) for n in message.tables]
            self._cliques[message] = order, network.shape(order), tables
        order, shape, tables = self._cliques[message]
        terms = tables + [_aligned(sent[given], given.scope, order) for given in message.inputs]
        product = np.zeros((*shape, max((term.shape[-1] for term in terms), default=1)))
        for term in terms:
            product += term
        if len(order) == len(message.scope):
            return product
        product = product.reshape(-1, *product.shape[-1 - len(message.scope) :])
        peak = _exponentiate(product)
        return peak + log_of(product.sum(axis=0))


class Entries:
    """The messages by which evidence enters a plan."""

    def __init__(self, plan: Plan) -> None:
        self._spans = plan.spans

    def logs(self, message: Lookup | SoftEntry, observed: Observations, nu: Floats) -> Floats:
        """Return a (rows, entries) log message. It is 0 for a port that is missing or has exponent 0."""
        if len(observed.likelihoods) == 1:
            return self._of_one_row(message, observed, nu)
        ports = list(message.ports) if isinstance(message, Lookup) else [message.port]
        codes = observed.codes[ports]
        weights = nu[ports] if message.tempered else np.ones((len(ports), 1))
        if isinstance(message, SoftEntry):
            active = ((codes >= 0) & (weights > 0)).T
            likelihoods = np.where(active, observed.likelihoods[:, self._spans[message.port]], 1.0)
            return weights.T * log_of(np.where(active, likelihoods @ message.table.T, 1.0))
        table, starts = message.stacked
        chosen = table.take(starts[:, None] + (codes + 1) * (weights > 0), axis=0)
        return np.einsum("pr,pre->re", weights, chosen)

    def _of_one_row(self, message: Lookup | SoftEntry, observed: Observations, nu: Floats) -> Floats:
        """A fast path of `logs`: a single row needs only one row of each table, and no masks."""
        codes = observed.codes[:, 0]
        weights = nu[:, 0] if message.tempered else np.ones(len(codes))
        if isinstance(message, SoftEntry):
            if codes[message.port] < 0 or not weights[message.port] > 0:
                return np.zeros((1, len(message.table)))
            return weights[message.port] * log_of(observed.likelihoods[:, self._spans[message.port]] @ message.table.T)
        pairs = zip(message.ports, message.tables, strict=True)
        active = {port: table[codes[port]] for port, table in pairs if codes[port] >= 0 and weights[port] > 0}
        rows = np.array(list(active.values())).reshape(len(active), message.tables[0].shape[1])
        return (weights[list(active), None] * log_of(rows)).sum(axis=0, keepdims=True)


def _aligned(values: Floats, scope: Scope, order: Scope) -> Floats:
    """Transpose and expand a message so that it has one axis for each node of `order`."""
    if scope == order:
        return values
    values = values.transpose(*(scope.index(node) for node in order if node in scope), -1)
    return values[tuple(slice(None) if node in scope else None for node in order)]


def _exponentiate(logs: Floats) -> Floats:
    """Replace `logs` by exp(logs - peak) in place, and return the peak: a finite maximum over the first axis."""
    peak = logs.max(axis=0, initial=LOWEST_LOG)
    logs -= peak
    np.exp(logs, out=logs)
    return peak
