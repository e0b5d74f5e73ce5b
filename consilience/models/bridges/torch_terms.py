"""Prepare the terms that take raw readings for use in torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from consilience.core.extras import needing
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.model import FittedModel
from consilience.models.trust.messages import exponents
from consilience.models.trust.parameters import Parameters, TermInputs

with needing("pyro"):
    import torch


@dataclass(frozen=True)
class _EvaluatedTerm:
    """The covariance `term` on fixed rows, with their densities in `evidence`.

    `applies` is 1 in the rows that have at least two of the term's sources.
    """

    term: Any
    evidence: Any
    applies: Any

    def message(self, inputs: TermInputs) -> tuple[Any, Any]:
        # The term makes its constants on the default device.
        with self.applies.device:
            message, exponent = self.term.tempered(self.evidence, self.term.said(inputs).double())
        return message.to(inputs.tempered), (exponent * self.applies).to(inputs.tempered)


def with_readings(
    tensors: Parameters, model: FittedModel, numbers: Mapping[int, Floats], present: Booleans, folds: Integers | None
) -> Parameters:
    """Give the raw readings `numbers` to the covariance term in `tensors`, the model's parameters in torch.

    The densities of the readings depend on nothing that is trained or sampled. NumPy therefore computes them once, in
    double precision, and torch differentiates only the rest of the message.
    """
    terms: list[Any] = list(tensors.terms)
    for at, term in enumerate(list[Any](model.terms)):
        if hasattr(term, "numeric"):
            evidence, applies = term.evidence(numbers, exponents(model.trust, present)[0] > 0, folds)
            *parts, applies = (torch.tensor(part, device=tensors.prior.device) for part in (*evidence, applies))
            terms[at] = _EvaluatedTerm(terms[at], evidence._make(parts), applies)
    return replace(tensors, terms=tuple(terms))
