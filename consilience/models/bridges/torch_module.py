"""The fusion as a torch module, so that networks can be trained through it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from consilience.core.aliases import SourceData
from consilience.core.arrays import converted
from consilience.core.extras import needing
from consilience.core.numerics import Array, Floats
from consilience.core.wording import listing, require_known, show
from consilience.models.bridges.torch_terms import with_readings
from consilience.models.engines.recognition import recognise
from consilience.models.model import FittedModel
from consilience.models.sources.embedding import judged
from consilience.models.trust.messages import log_posterior
from consilience.models.trust.reports import Likelihoods, Report, Reports, States

with needing("pyro"):
    import torch
    from torch import Tensor, nn

# Each trainable parameter is kept on an unconstrained scale. A pair holds the transform to that scale and its inverse.
_LINEAR, _LOG = (torch.clone, torch.clone), (lambda x: x.clamp_min(1e-30).log(), torch.exp)
_LOGIT = lambda x: x.logit().clamp(-700, 700), torch.sigmoid
_SCALES: dict[str, Any] = {
    **dict.fromkeys(("trust_bias", "trust_class_shift", "trust_class_shift_alone"), _LINEAR),
    **dict.fromkeys(("trust_sharpness", "trust_sharpness_alone", "trust_nu_all", "trust_nu_few"), _LOG),
    **dict.fromkeys(("trust_fault_rate", "trust_allowance"), _LOGIT),
}


class FusionModule(nn.Module):
    """A fitted `BayesFusion` as a torch module. Make one with `fusion.to_torch()`.

    Call it with a mapping from name to tensor. It returns the fusion's log posterior, of shape (rows, classes).
    `inputs` makes such a mapping from any `X`, and a network's output can then replace a source's entry.

    - A `Scores` or `Features` source takes probabilities of shape (rows, classes), with a row of NaN where it is
      missing. For a classifier of another node, the columns are that node's states.
    - A `Category` or `Measurement` source takes positions in its `states_`, of shape (rows,), with -1 where it is
      missing.
    - Each source in the fusion's `covarying_` also takes "<source>.readings", its raw readings of shape (rows, fields).
      They are required wherever two of those sources are present. No gradient flows to them.
    - An `Embedding` source may also take "<source>.recognition", its evidence that the row is of a known class. If it
      is left out, the probabilities are conditional on the class being a known one.

    A source that the mapping omits is missing. The module's parameters are the fusion's trust. They are frozen, so that
    only the networks upstream learn, until `requires_grad_()` is called. The module is in float64 until it is moved
    with `to`.
    """

    def __init__(self, model: FittedModel) -> None:
        super().__init__()
        self._model = model
        self.names = list(model.sources)
        # The keys of the further inputs, by the position of their source.
        self._readings = {at: f"{self.names[at]}.readings" for at in model.numeric}
        self._recognition = {
            at: f"{name}.recognition" for at, name in enumerate(self.names) if model.sources[name].recognises
        }
        shares = model.trust.class_shares
        converted(model.parameters, self._register)
        # The class prior that each classifier's probabilities assume.
        self._priors = []
        for at, source in enumerate(model.sources.values()):
            usual = model.subjects[at].shares if at in model.subjects else shares
            prior = getattr(source, "prior_", usual)
            self._priors.append(prior if len(prior) == len(usual) else usual)
            self.register_buffer(f"source_prior_{at}", torch.tensor(self._priors[at]))

    def _register(self, name: str, values: Array) -> None:
        if name in _SCALES:
            self.register_parameter(name, nn.Parameter(_SCALES[name][0](torch.tensor(values)), requires_grad=False))
        else:
            self.register_buffer(name, torch.tensor(values))

    def _tensor(self, name: str, _: Array) -> Tensor:
        return _SCALES[name][1](getattr(self, name)) if name in _SCALES else getattr(self, name)

    def inputs(self, X: SourceData) -> dict[str, Tensor]:
        """Convert readings to the mapping that the module takes.

        Parameters
        ----------
        X : SourceData
            The readings, as for `predict_proba`.

        Returns
        -------
        dict of str to Tensor
            Each source's reports and any further inputs, on the module's device. The first axis is always the rows.
        """
        model = self._model
        with model.read(X) as batch:
            reports = model.reports(batch)
            # This warns of rows that may be of no known class.
            recognise(model, batch)
        further = {self._readings[at]: values for at, values in reports.numbers.items()}
        for at, key in self._recognition.items():
            if (name := self.names[at]) in batch.columns:
                further[key] = np.column_stack(model.sources[name].recognition(batch.readings(name)))
        tensors = {}
        for name, report, prior in zip(self.names, reports.by_source, self._priors, strict=True):
            if isinstance(report, States):
                tensors[name] = torch.tensor(report.values).to(self.prior.device, torch.long)
            else:
                tensors[name] = torch.tensor(report.values * prior / (report.values @ prior)[:, None]).to(self.prior)
        return tensors | {key: torch.tensor(values, device=self.prior.device) for key, values in further.items()}

    def forward(self, given: Mapping[str, Tensor]) -> Tensor:
        """Return the (rows, classes) log posterior, from a mapping as the class describes it."""
        further = {*self._readings.values(), *self._recognition.values()}
        require_known([key for key in given if key not in further], self.names, noun="source", where="The input")
        if further.issuperset(given):
            raise ValueError("The input holds no source. Give at least one.")
        rows = len(next(iter(given.values())))
        parameters = converted(self._model.parameters, self._tensor)
        by_source = [self._report(position, given.get(name), rows) for position, name in enumerate(self.names)]
        reports = Reports.of(by_source, parameters.tables, parameters.trust.class_shares)
        if self._readings:
            present = reports.present.numpy(force=True)
            parameters = with_readings(parameters, self._model, self._numbers(given, present), present, None)
        return self._allowing_for_unknown(log_posterior(parameters, reports), given)

    def _numbers(self, given: Mapping[str, Tensor], present: Array) -> dict[int, Floats]:
        """Return the raw readings for the covariance term, or refuse if the answer depends on one that is absent."""
        compared = present[list(self._readings)].sum(axis=0) > 1
        if absent := [key for at, key in self._readings.items() if key not in given and present[at, compared].any()]:
            raise ValueError(
                f"This fusion compares the raw readings of its numeric sources, so the input also needs "
                f"{listing(absent)}, each of shape (rows, fields). Start from module.inputs(X), which has them, or fit "
                "the fusion with joint=False."
            )
        widths = [width for term in self._model.terms for width in getattr(term, "widths", ())]
        return {
            at: _checked(key, given[key], (present.shape[1], width)).double().numpy(force=True)
            for (at, key), width in zip(self._readings.items(), widths, strict=True)
            if key in given
        }

    def _allowing_for_unknown(self, logs: Tensor, given: Mapping[str, Tensor]) -> Tensor:
        """Spread the probability that a row is of no known class evenly over the classes."""
        keys = {at: key for at, key in self._recognition.items() if key in given and self.names[at] in given}
        if not keys:
            return logs
        evidence = torch.stack([_checked(key, given[key], (len(logs), 2)) for key in keys.values()], dim=1).to(logs)
        odds, least = evidence.unbind(dim=2)
        known, _ = judged(odds, least, logs.new_tensor(self._model.trust.nu_alone[list(keys)]))
        return torch.logaddexp(logs + known.log()[:, None], ((1 - known) / logs.shape[1]).log()[:, None])

    def _report(self, position: int, values: Tensor | None, rows: int) -> Report:
        is_classifier = self._model.trust.is_classifier[position]
        shape = (rows, len(self._priors[position])) if is_classifier else (rows,)
        values = self.prior.new_full(shape, torch.nan if is_classifier else -1) if values is None else values
        _checked(self.names[position], values, shape)
        if not is_classifier:
            return States(values.long())
        ratios = values.nan_to_num(1).to(self.prior.dtype) / getattr(self, f"source_prior_{position}")
        return Likelihoods(ratios.masked_fill(values.isnan().any(dim=1, keepdim=True), torch.nan))


def _checked(name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    if values.shape != shape:
        raise ValueError(f"Source {show(name)} has the shape {tuple(values.shape)}, but {shape} was expected.")
    return values
