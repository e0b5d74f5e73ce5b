"""The fusion as a torch module, so that networks can be trained through it."""

from collections.abc import Mapping
from typing import Any

from consilience.core.arrays import converted
from consilience.core.extras import needing
from consilience.core.numerics import Array
from consilience.core.wording import require_known, show
from consilience.models.engines.recognition import recognise
from consilience.models.model import FittedModel
from consilience.models.trust.messages import log_posterior
from consilience.models.trust.reports import Likelihoods, Report, Reports, States

with needing("pyro"):
    import torch
    from torch import Tensor, nn

# The parameters, each on a scale on which any value is valid: the way there, and the way back.
_LINEAR, _LOG = (torch.clone, torch.clone), (lambda x: x.clamp_min(1e-30).log(), torch.exp)
_LOGIT = lambda x: x.logit().clamp(-700, 700), torch.sigmoid
_SCALES: dict[str, Any] = {
    **dict.fromkeys(("trust_bias", "trust_class_shift", "trust_class_shift_alone"), _LINEAR),
    **dict.fromkeys(("trust_sharpness", "trust_sharpness_alone", "trust_nu_all", "trust_nu_few"), _LOG),
    **dict.fromkeys(("trust_fault_rate", "trust_allowance"), _LOGIT),
}


class FusionModule(nn.Module):
    """A fitted `BayesFusion` in torch, in float64 until it is moved with `to`. Make one with `fusion.to_torch()`.

    Call it with a mapping from source name to tensor, to get the (rows, classes) log posterior:

    - for `Scores` or `Features`, (rows, classes) probabilities, with a row of NaN where missing. For a
      classifier of another node, the columns are that node's states;
    - for `Category` or `Measurement`, (rows,) positions in its `states_`, with -1 where missing.

    An absent source is missing. `inputs` makes such a mapping from any `X`. The module's parameters are the fusion's
    trust. They are frozen, so that only the networks upstream learn; `requires_grad_()` lets them learn too.

    The module sees no `Embedding`, so its answer takes the row to be of a known class. `inputs` warns of any other.
    """

    def __init__(self, model: FittedModel) -> None:
        super().__init__()
        self._model = model
        self.names = list(model.sources)
        shares = model.trust.class_shares
        converted(model.parameters, self._register)
        # The shares of the classes under which each classifier's probabilities were made.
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

    def inputs(self, X: Any) -> dict[str, Tensor]:
        """Have the fusion's sources read `X`, and return their reports on this module's device."""
        with self._model.read(X) as batch:
            reports = self._model.reports(batch).by_source
            recognise(self._model, batch)
        tensors = {}
        for name, report, prior in zip(self.names, reports, self._priors, strict=True):
            if isinstance(report, States):
                tensors[name] = torch.tensor(report.values).to(self.prior.device, torch.long)
            else:
                tensors[name] = torch.tensor(report.values * prior / (report.values @ prior)[:, None]).to(self.prior)
        return tensors

    def forward(self, given: Mapping[str, Tensor]) -> Tensor:
        require_known(given, self.names, noun="source", where="The input")
        if not given:
            raise ValueError("The input holds no source. Give at least one.")
        rows = len(next(iter(given.values())))
        parameters = converted(self._model.parameters, self._tensor)
        reports = [self._report(position, given.get(name), rows) for position, name in enumerate(self.names)]
        return log_posterior(parameters, Reports.of(reports, parameters.tables, parameters.trust.class_shares))

    def _report(self, position: int, values: Tensor | None, rows: int) -> Report:
        is_classifier = self._model.trust.is_classifier[position]
        shape = (rows, len(self._priors[position])) if is_classifier else (rows,)
        values = self.prior.new_full(shape, torch.nan if is_classifier else -1) if values is None else values
        if values.shape != shape:
            name = show(self.names[position])
            raise ValueError(f"Source {name} has the shape {tuple(values.shape)}, but {shape} was expected.")
        if not is_classifier:
            return States(values.long())
        ratios = values.nan_to_num(1).to(self.prior.dtype) / getattr(self, f"source_prior_{position}")
        return Likelihoods(ratios.masked_fill(values.isnan().any(dim=1, keepdim=True), torch.nan))
