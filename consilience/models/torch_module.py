"""The fusion as a torch module, so that networks can be trained through it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from consilience.core.extras import needing
from consilience.core.numerics import Floats
from consilience.core.wording import require_known, show
from consilience.inference.schedule import smoothed
from consilience.models.inputs import all_readings
from consilience.models.sources.scores import Scores

with needing("pyro"):
    import torch
    from torch import Tensor, nn

if TYPE_CHECKING:
    from consilience.models.bayes import BayesFusion


def calibrated(probabilities: Tensor, floor: Tensor, sharpness: Tensor, bias: Tensor, mix: Tensor) -> Tensor:
    """Turn a classifier's probabilities into likelihood ratios; `Trust` has the formula."""
    return torch.softmax(sharpness * _log(probabilities + floor) + bias, dim=-1) / mix


def boosts(probabilities: Tensor, confusion: Tensor, mix: Tensor) -> Tensor:
    """The class-by-class factor on (rows, sources, classes) evidence."""
    return torch.einsum("rsk,skj->rsj", probabilities - mix, confusion).exp()


def stacked(matrices: Sequence[Floats | None], classes: int) -> Tensor:
    return torch.tensor(np.array([np.zeros((classes, classes)) if own is None else own for own in matrices]))


def log_posterior(evidence: Tensor, fault_rate: Tensor, nu: Tensor, mix: Tensor, prior: Tensor) -> Tensor:
    """Fuse (..., sources, classes) evidence, with fault rates and exponents that broadcast to (..., sources)."""
    evidence = evidence / (evidence @ mix).clamp_min(torch.finfo(evidence.dtype).tiny)[..., None]
    messages = (1 - fault_rate[..., None]) * evidence + fault_rate[..., None]
    return torch.log_softmax(_log(prior) + (nu[..., None] * _log(messages)).sum(dim=-2), dim=-1)


def _log(values: Tensor) -> Tensor:
    """A logarithm whose value and gradient stay finite at 0."""
    return values.clamp_min(torch.finfo(values.dtype).tiny).log()


class FusionModule(nn.Module):
    """A fitted `BayesFusion` in torch, in float64 until it is moved with `to`. Make one with `fusion.to_torch()`.

    Call it with a mapping from source name to tensor, to get the (rows, classes) log posterior:

    - for `Scores` or `Features`, (rows, classes) probabilities, with a row of NaN where missing;
    - for `Category` or `Measurement`, (rows,) positions in its `states_`, with -1 where missing.

    An absent source is missing. `inputs` makes such a mapping from any `X`. The module's parameters are the fusion's
    trust. They are frozen, so that only the networks upstream learn; `requires_grad_()` lets them learn too.
    """

    def __init__(self, fusion: "BayesFusion") -> None:
        super().__init__()
        self._read, compiled = fusion._read, fusion._compiled
        self._sources, trust, self.names = compiled.sources, compiled.trust, list(compiled.sources)
        count, classes = len(self.names), len(trust.mix)
        overlap = trust.overlap.of(np.eye(count, dtype=bool))
        soft = np.array([port.soft for port in compiled.ports])
        self._divisors = [
            s.prior_ if isinstance(s, Scores) and len(s.prior_) == classes else trust.mix
            for s in self._sources.values()
        ]
        tables = [smoothed(compiled.graph.network.tables[p.node], p.smoothing).T for p in compiled.ports if not p.soft]
        self._starts = dict(
            zip(np.flatnonzero(~soft).tolist(), np.cumsum([0, *map(len, tables)]).tolist(), strict=False)
        )
        buffers = {"mix": trust.mix, "prior": compiled.prior, "floor": trust.floor, "overlap": overlap, "soft": soft}
        buffers |= {"divisors": np.array(self._divisors), "tables": np.vstack([np.empty((0, classes)), *tables])}
        for name, value in (buffers | {"nu_alone": trust.nu_alone}).items():
            self.register_buffer(name, torch.tensor(value))
        matrices = [*trust.confusion, *trust.confusion_alone]
        learned = {
            "bias": torch.tensor(trust.bias),
            "confusion": stacked(matrices if any(own is not None for own in matrices) else [], classes),
            "log_sharpness": _log(torch.tensor(np.array([trust.sharpness, trust.sharpness_alone]))),
            "log_nu": torch.tensor(np.array([trust.nu_all, trust.nu_few])).clamp_min(1e-30).log(),
            "logit_fault_rate": torch.tensor(trust.fault_rate * soft).logit().clamp(-700, 700),
            "logit_allowance": torch.tensor(trust.allowance).logit().clamp(-700, 700),
        }
        for name, value in learned.items():
            self.register_parameter(name, nn.Parameter(value, requires_grad=False))

    def inputs(self, X: Any) -> dict[str, Tensor]:
        """Have the fusion's sources read `X`, and return their reports on this module's device."""
        batch, tensors = self._read(X), {}
        readings = all_readings(batch, self.names)
        for (name, source), divisor in zip(self._sources.items(), self._divisors, strict=True):
            reports = source.report(readings[name])
            if reports.ndim == 2:
                reports = reports * divisor / (reports @ divisor)[:, None]
            dtype = self.mix.dtype if reports.ndim == 2 else torch.long
            tensors[name] = torch.as_tensor(reports, dtype=dtype, device=self.mix.device)
        batch.ledger.warn()
        return tensors

    def forward(self, reports: Mapping[str, Tensor]) -> Tensor:
        probabilities, present = self.posteriors(reports)
        heard = present & (self.nu_alone > 0)
        alone = heard.sum(dim=1, keepdim=True) <= 1
        sharpness = torch.where(alone, *self.log_sharpness.flip(0)).exp()[..., None]
        ratios = calibrated(probabilities, self.floor[:, None], sharpness, self.bias, self.mix)
        allowance = (self.logit_allowance.sigmoid() * ~alone)[..., None]
        evidence = (1 - allowance) * ratios + allowance * ratios.mean(dim=-1, keepdim=True)
        if len(self.confusion):
            joint, lone = (boosts(probabilities, own, self.mix) for own in self.confusion.chunk(2))
            evidence = evidence * torch.where(self.soft[:, None], torch.where(alone[..., None], lone, joint), 1)
        share, (most, few) = heard.to(self.mix.dtype) @ self.overlap.T, self.log_nu.exp()
        nu = torch.where(alone, self.nu_alone, 1 / (share / most + (1 - share) / few)) * heard
        return log_posterior(evidence, self.logit_fault_rate.sigmoid(), nu, self.mix, self.prior)

    def posteriors(self, reports: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return each source's own (rows, sources, classes) posterior, and where it is present."""
        require_known(reports, self.names, noun="source", where="The input")
        if not reports:
            raise ValueError("The input holds no source. Give at least one.")
        rows, classes = len(next(iter(reports.values()))), len(self.mix)
        likelihoods, present = [], []
        for position, name in enumerate(self.names):
            shape = (rows,) if position in self._starts else (rows, classes)
            given = reports.get(name, self.mix.new_full(shape, torch.nan if len(shape) == 2 else -1))
            if given.shape != shape:
                raise ValueError(f"Source {show(name)} has the shape {tuple(given.shape)}, but {shape} was expected.")
            if len(shape) == 2:
                present.append(~given.isnan().any(dim=1))
                own = given.to(self.mix.dtype) / self.divisors[position]
            else:
                present.append(given >= 0)
                start, states = self._starts[position], len(self._sources[name].states_ or ())
                own = self.tables[start : start + states][given.long().clamp_min(0)]
            likelihoods.append(torch.where(present[-1][:, None], own, 1.0))
        joint = torch.stack(likelihoods, dim=1) * self.mix
        return joint / joint.sum(dim=-1, keepdim=True), torch.stack(present, dim=1)
