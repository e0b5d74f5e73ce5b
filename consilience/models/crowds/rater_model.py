"""Raters as a probabilistic program, from the prevalence down to each answer."""

from collections.abc import Mapping
from math import log
from numbers import Real
from typing import Any

import numpy as np

from consilience.core.extras import needing
from consilience.core.wording import require_count, require_known
from consilience.models.crowds.constants import ERRORS_A_CLASS, LIKENESS

#: The sites that can be given a prior, from the top of the hierarchy.
SITES = ("prevalence", "typical_hits", "typical_errors", "spread", "likeness", "hits")
# A skill that is worth SKILL_ANSWERS answers has about this standard deviation, in log odds.
_USUAL_SPREAD = 0.7


class RaterModel:
    """A Pyro model of who answers what. Call it with no answers to simulate some, or with answers to infer the rest.

        prevalence           ~ Dirichlet(1, ..., 1)
        typical_hits[k]      ~ Beta(6, 2)               how often a typical rater is right about class k
        typical_errors[k]    ~ Dirichlet(4, ..., 4)     which other class they name when wrong
        spread               ~ LogNormal(log 0.7, 0.5)  how far raters differ in skill
        likeness             ~ LogNormal(log 10, 0.5)   how closely a rater's classes follow that skill
        skill[r]             ~ Normal(0, 1)
        hits[r, k]           ~ Beta, with the mean expit(logit(typical_hits[k]) + spread * skill[r]), worth `likeness`
        errors[r, k]         ~ Dirichlet(4 * (classes - 1) * typical_errors[k])
        label[i]             ~ Categorical(prevalence)
        answer of r to i     ~ Categorical(confusion[r, label[i]]), which `hits` and `errors` make up

    Given answers, each item's label is summed out, so that SVI and NUTS see only continuous sites. Needs Pyro.

    Parameters
    ----------
    item, rater : (answers,) integer arrays
        Who answers which item, both numbered from 0.
    classes : int
    priors : mapping, optional
        A Pyro distribution, or a fixed value, for any site above from `prevalence` to `likeness`, or for `hits`.
    items, raters : int, optional
        How many there are, if the last have no answer.
    """

    def __init__(
        self,
        item: Any,
        rater: Any,
        classes: int = 2,
        *,
        priors: Mapping[str, Any] | None = None,
        items: int | None = None,
        raters: int | None = None,
    ) -> None:
        with needing("pyro"):
            import pyro  # noqa: F401
            import torch
        item, rater = np.asarray(item), np.asarray(rater)
        if item.ndim != 1 or item.shape != rater.shape or not all(map(_are_positions, (item, rater))):
            raise ValueError("item and rater must hold one whole number from 0 for each answer. See pandas.factorize.")
        require_count(classes - 1, "classes - 1")
        require_known(priors or {}, SITES, noun="site with a prior", where="priors")
        self.item, self.rater = torch.tensor(item).long(), torch.tensor(rater).long()
        self.items = int(item.max(initial=-1)) + 1 if items is None else items
        self.raters = int(rater.max(initial=-1)) + 1 if raters is None else raters
        self.classes = classes
        self.priors = dict(priors or {})

    def __call__(
        self,
        answer: Any = None,
        label: Any = None,
        *,
        weight: Any = None,
        answer_weight: Any = None,
        known: Any = None,
        beside: Any = None,
    ) -> dict[str, Any]:
        """Run the program, and return its `prevalence` and `confusion`; with no `answer`, also a `label` and `answer`.

        Parameters
        ----------
        answer : (answers,) integers
        label : (items,) integers, optional
            The true class, or -1.
        weight, answer_weight : (items,) and (answers,) arrays, optional
            What each item, and each answer, counts as.
        known : (raters, classes, classes) array, optional
            Counts of answers by true class, from elsewhere.
        beside : (items, classes) tensor, optional
            The log likelihoods that other sources give.
        """
        import pyro
        import torch
        from pyro.distributions import Categorical

        prevalence, confusion = self.parameters()
        drawn = {"prevalence": prevalence, "confusion": confusion}
        if answer is None:
            with pyro.plate("items", self.items):
                label = pyro.sample("label", Categorical(prevalence))
            with pyro.plate("answers", len(self.item)):
                answer = pyro.sample("answer", Categorical(confusion[self.rater, label[self.item]]))
            return drawn | {"label": label, "answer": answer}
        logs = confusion.log()
        each = logs.transpose(-1, -2).flatten(-3, -2).index_select(-2, self.rater * self.classes + _tensor(answer))
        each = each if answer_weight is None else each * _tensor(answer_weight)[:, None]
        joint = each.new_zeros((*each.shape[:-2], self.items, self.classes)).index_add(-2, self.item, each)
        joint = joint + prevalence.log()[..., None, :] + (0 if beside is None else beside)
        if label is not None:
            label = _tensor(label)[:, None]
            joint = joint.masked_fill((label >= 0) & (label != torch.arange(self.classes)), -torch.inf)
        pyro.factor("answers", (joint.logsumexp(-1) * (1 if weight is None else _tensor(weight))).sum(-1))
        if known is not None:
            pyro.factor("known", (_tensor(known) * logs).sum((-3, -2, -1)))
        return drawn

    def parameters(self) -> tuple[Any, Any]:
        """Draw the prevalence and the tables. Under `pyro.condition`, this turns a posterior's draws into them."""
        import torch
        from pyro.distributions import Dirichlet

        return self._site("prevalence", Dirichlet(torch.ones(self.classes, dtype=torch.float64))), self._confusion()

    def _confusion(self) -> Any:
        """Draw the hierarchy, and return the (raters, classes, answers) tables."""
        import torch
        from pyro.distributions import Beta, Dirichlet

        one = torch.tensor(1.0, dtype=torch.float64)
        classes = self.classes
        raters = self.raters
        if not raters:
            return one.new_ones((0, classes, classes))
        hits = self._site("hits", Beta(one, one), raters, classes) if "hits" in self.priors else self._hits()
        # A hit rate of exactly 0 or 1 would have no logarithm.
        hits = hits.clamp(1e-12, 1 - 1e-12)[..., None]
        errors = one.new_ones((classes, 1))
        if classes > 2:
            typical = self._site("typical_errors", Dirichlet(ERRORS_A_CLASS * one.expand(classes - 1)), classes)
            borrowed = ERRORS_A_CLASS * (classes - 1) * typical[..., None, :, :]
            errors = self._site("errors", Dirichlet(borrowed), raters, classes)
        # Each row's errors skip its own class.
        true = torch.arange(classes)[:, None]
        said = torch.arange(classes)
        errors = errors[..., true, (said - (said > true).long()).clamp(max=classes - 2)]
        return torch.where(true == said, hits, (1 - hits) * errors)

    def _hits(self) -> Any:
        """Draw the (raters, classes) hit rates.

        A rater with few answers has hit rates that follow their skill closely, which samplers handle badly. So the
        site, `hit_log_odds`, leaves out that part of the skill. The distribution of the rates is unchanged.
        """
        import torch
        from pyro.distributions import Beta, LogNormal, Normal, TransformedDistribution, transforms

        one = torch.tensor(1.0, dtype=torch.float64)
        typical = self._site("typical_hits", Beta(6 * one, 2 * one), self.classes)
        spread = self._site("spread", LogNormal(log(_USUAL_SPREAD) * one, one / 2))[..., None, None]
        likeness = self._site("likeness", LogNormal(log(LIKENESS) * one, one / 2))[..., None, None]
        skill = spread * self._site("skill", Normal(0 * one, one), self.raters)[..., None]
        centre = typical.logit()[..., None, :] + skill
        answers = self.rater.bincount(minlength=self.raters)[:, None] / self.classes
        followed = skill * LIKENESS / (LIKENESS + answers)
        rates = Beta(likeness * centre.sigmoid(), likeness * (-centre).sigmoid())
        steps = [transforms.SigmoidTransform().inv, transforms.AffineTransform(-followed, 1.0)]
        rest = self._site("hit_log_odds", TransformedDistribution(rates, steps), self.raters, self.classes)
        return (followed + rest).sigmoid()

    def _site(self, name: str, default: Any, *shape: int) -> Any:
        """Draw an array of the `shape` from the user's prior, or else the `default`."""
        import pyro
        import torch

        prior = self.priors.get(name, default)
        try:
            if isinstance(prior, Real | list | tuple | np.ndarray | torch.Tensor):
                return _tensor(prior).double().expand((*shape, *default.event_shape))
            if prior.event_shape == default.event_shape:
                expanded = prior.expand(torch.broadcast_shapes(default.batch_shape, shape))
                return pyro.sample(name, expanded.to_event(len(shape))).double()
        except (AttributeError, RuntimeError):
            if name not in self.priors:
                raise
        wanted = (*shape, *default.event_shape)
        raise ValueError(f"The prior of {name} must be a Pyro distribution or a value, for the shape {wanted}.")


def _are_positions(values: Any) -> bool:
    return bool(not values.size or (values.dtype.kind in "iu" and values.min() >= 0))


def _tensor(values: Any) -> Any:
    import torch

    return values if isinstance(values, torch.Tensor) else torch.tensor(np.asarray(values))
