"""The log loss of the fusion on some scenarios, and its gradient. `trust/messages.py` has the formulas."""

import numpy as np
from scipy.sparse import csc_array

from consilience.core.arrays import safe_log
from consilience.core.numerics import Floats
from consilience.models.learning.failures import Scenarios
from consilience.models.learning.optimiser import Values
from consilience.models.trust.messages import LEAST_MESSAGE, overlap_heard
from consilience.models.trust.parameters import Trust


class Objective:
    """A function of `sharpness`, `bias`, `allowance`, `fault_rate`, `nu` and, if it is given, `class_shift`.

    `nu` is (2, sources), for all and for few sources. `class_shift` has one matrix for each classifier, times its
    exponent: otherwise a large exponent would let it escape its prior. With a `leniency` q, the loss of a scenario is
    (1 - p**q) / q in place of -log p (Zhang and Sabuncu 2018).

    Arrays are (classes, rows) here, one source at a time, which keeps them in the processor's cache.
    """

    def __init__(self, probabilities: Floats, trust: Trust, scenarios: Scenarios, leniency: float = 0.0) -> None:
        self._trust, self._scenarios, self._leniency = trust, scenarios, leniency
        self._shares = trust.class_shares[:, None]
        self._overlap = overlap_heard(trust, scenarios.donors >= 0)
        self._heard = scenarios.donors >= 0
        self._logs, self._centred, self._donors, self._gathers = [], [], [], []
        for source, (values, donors) in enumerate(zip(probabilities, scenarios.donors, strict=True)):
            # Votes and levels repeat, and each distinct report needs working out only once.
            values = np.vstack([values, np.eye(values.shape[1])])
            logs = safe_log(values + trust.floor[source])
            used = np.maximum(donors, 0)
            # A sum with unrelated factors tells reports apart, and is much quicker to sort than whole rows are.
            keys = logs @ np.cos(np.arange(logs.shape[1]))
            _, first, which = np.unique(keys[used], return_index=True, return_inverse=True)
            logs, values = (np.ascontiguousarray(part[used[first]].T) for part in (logs, values))
            self._logs.append(logs - logs.max(axis=0))
            self._centred.append(values - self._shares)
            self._donors.append(which)
            self._gathers.append(
                csc_array((np.ones(len(which)), which, np.arange(len(which) + 1)), (len(first), len(which)))
            )

    def __call__(self, values: Values) -> tuple[float, Values]:
        labels = self._scenarios.labels
        weights = self._scenarios.weights
        most, few = values["nu"]
        nu = self._heard / (self._overlap / most[:, None] + (1 - self._overlap) / few[:, None])
        shifted = np.flatnonzero(self._trust.is_classifier).tolist() if "class_shift" in values else []
        shifts = {source: values["class_shift"][at] / most[source] for at, source in enumerate(shifted)}
        steps = [self._forward(source, values, shifts.get(source)) for source in range(len(nu))]
        sent = [np.log(step[-1]).take(donors, axis=1) for step, donors in zip(steps, self._donors, strict=True)]

        logits = np.log(self._shares) + np.zeros(len(labels))
        for exponent, message in zip(nu, sent, strict=True):
            logits += exponent * message
        logits -= logits.max(axis=0)
        odds = np.exp(logits)
        truth = (labels, np.arange(len(labels)))
        surprise = np.log(odds.sum(axis=0)) - logits[truth]
        pull = weights * np.exp(-self._leniency * surprise)
        loss = (weights - pull).sum() / self._leniency if self._leniency else pull @ surprise

        by_logit = odds * (pull / odds.sum(axis=0))
        by_logit[truth] -= pull
        by_nu = np.array([np.einsum("kr,kr->r", by_logit, message) for message in sent]) * nu**2
        gradient = {name: np.zeros_like(value) for name, value in values.items()}
        gradient["nu"][:] = (by_nu * self._overlap).sum(axis=1), (by_nu * (1 - self._overlap)).sum(axis=1)
        gradient["nu"] /= values["nu"] ** 2
        by_logit = np.ascontiguousarray(by_logit.T)
        for source, step in enumerate(steps):
            self._gathers[source].data = nu[source]
            by_shift = self._backward(source, values, step, (self._gathers[source] @ by_logit).T, gradient)
            if source in shifts:
                by_matrix = gradient["class_shift"][shifted.index(source)]
                by_matrix[:] = self._centred[source] @ by_shift.T / most[source]
                gradient["nu"][0, source] -= (by_matrix * shifts[source]).sum()
        return float(loss), gradient

    def _forward(self, source: int, values: Values, shift: Floats | None) -> tuple[Floats, ...]:
        """Return the calibrated ratios, the shift's factors, the evidence and the message."""
        allowance, rate = values["allowance"][source], values["fault_rate"][source]
        ratios = np.exp(values["sharpness"][source] * self._logs[source] + values["bias"][source][:, None])
        ratios /= ratios.sum(axis=0) * self._shares
        factors = np.ones(1) if shift is None else np.exp(np.minimum(shift.T @ self._centred[source], 100))
        evidence = ((1 - allowance) * ratios + allowance * (self._trust.failure_shares @ ratios)) * factors
        return ratios, factors, evidence, (1 - rate) * evidence + (rate * (self._shares.T @ evidence) + LEAST_MESSAGE)

    def _backward(
        self, source: int, values: Values, step: tuple[Floats, ...], by_log: Floats, gradient: Values
    ) -> Floats:
        """Carry the gradient back through `_forward`, and return that of the logarithms of the factors."""
        ratios, factors, evidence, message = step
        shares = self._shares
        allowance, rate = values["allowance"][source], values["fault_rate"][source]
        by_message = np.divide(by_log, message, order="C")
        total = by_message.sum(axis=0)
        gradient["fault_rate"][source] = total @ (shares[:, 0] @ evidence) - np.vdot(by_message, evidence)
        by_evidence = (1 - rate) * by_message + rate * total * shares
        by_allowed = by_evidence * factors
        total = by_allowed.sum(axis=0)
        gradient["allowance"][source] = total @ (self._trust.failure_shares @ ratios) - np.vdot(by_allowed, ratios)
        by_logit = ((1 - allowance) * by_allowed + allowance * total * self._trust.failure_shares[:, None]) * ratios
        by_logit -= ratios * shares * by_logit.sum(axis=0)
        gradient["bias"][source] = by_logit.sum(axis=1)
        gradient["sharpness"][source] = np.vdot(by_logit, self._logs[source])
        return by_evidence * evidence
