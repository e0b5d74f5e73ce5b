"""A hierarchical Dawid-Skene model of raters, as a Pyro program."""

from collections.abc import Mapping
from math import log
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from consilience.core.extras import needing
from consilience.core.wording import require_count, require_known
from consilience.models.crowds.constants import ERRORS_A_CLASS, LIKENESS

if TYPE_CHECKING:
    from torch import Tensor

#: The sites that can be given a prior, from the top of the hierarchy.
SITES = ("prevalence", "typical_hits", "typical_errors", "spread", "likeness", "hits")
# The standard deviation of skill, in log odds, that corresponds to a prior of SKILL_ANSWERS pseudo-answers.
_USUAL_SPREAD = 0.7


class RaterModel:
    """A hierarchical Dawid-Skene model in Pyro. Call it without answers to simulate, or with answers to infer.

        prevalence           ~ Dirichlet(1, ..., 1)
        typical_hits[k]      ~ Beta(6, 2)               how often a typical rater is right about class k
        typical_errors[k]    ~ Dirichlet(4, ..., 4)     which other class they give when wrong
        spread               ~ LogNormal(log 0.7, 0.5)  how far raters differ in skill
        likeness             ~ LogNormal(log 10, 0.5)   the concentration of a rater's hit rates around that skill
        skill[r]             ~ Normal(0, 1)
        hits[r, k]           ~ Beta(mean=expit(logit(typical_hits[k]) + spread * skill[r]), concentration=likeness)
        errors[r, k]         ~ Dirichlet(4 * (classes - 1) * typical_errors[k])
        label[i]             ~ Categorical(prevalence)
        answer of r to i     ~ Categorical(confusion[r, label[i]]), where `hits` and `errors` make up `confusion`

    Given answers, each item's label is marginalised, so that SVI and NUTS see only continuous sites. The class needs
    the `pyro` extra.

    Parameters
    ----------
    item, rater : array-like of int, of shape (answers,)
        The item and the rater of each answer, both numbered from 0.
    classes : int, default 2
        The number of classes.
    priors : mapping, optional
        A Pyro distribution or a fixed value for any site from `prevalence` to `likeness`, or for `hits`.
    items, raters : int, optional
        The number of each. The default is one more than the largest in `item` or `rater`.

    Examples
    --------
    Three raters who are never wrong each answer two items:

    >>> import consilience as cs
    >>> drawn = cs.RaterModel([0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2], priors={"hits": 1.0})()
    >>> tuple(drawn["confusion"].shape), drawn["answer"].equal(drawn["label"].repeat_interleave(3))
    ((3, 2, 2), True)
    """

    def __init__(
        self,
        item: ArrayLike,
        rater: ArrayLike,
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
        answer: ArrayLike | None = None,
        label: ArrayLike | None = None,
        *,
        weight: ArrayLike | None = None,
        answer_weight: ArrayLike | None = None,
        known: ArrayLike | None = None,
        beside: "Tensor | None" = None,
    ) -> "dict[str, Tensor]":
        """Run the Pyro program once.

        Parameters
        ----------
        answer : array-like of int, of shape (answers,), optional
            The observed classes. Without them, labels and answers are simulated and the other arguments are unused.
        label : array-like of int, of shape (items,), optional
            The true class, or -1 where it is unknown.
        weight : array-like of shape (items,), optional
            The weight of each item in the log likelihood. The default is 1.
        answer_weight : array-like of shape (answers,), optional
            The weight of each answer. The default is 1.
        known : array-like of shape (raters, classes, classes), optional
            Confusion counts known from elsewhere, by true class and answer.
        beside : Tensor of shape (items, classes), optional
            The log likelihoods of other sources.

        Returns
        -------
        dict of Tensor
            `prevalence` (classes,) and `confusion` (raters, classes, classes). A simulation also has `label` (items,)
            and `answer` (answers,).
        """
        import pyro
        import torch
        from pyro.distributions import Categorical

        prevalence, confusion = self.parameters()
        drawn = {"prevalence": prevalence, "confusion": confusion}
        if answer is None:
            with pyro.plate("items", self.items):
                drawn["label"] = pyro.sample("label", Categorical(prevalence))
            with pyro.plate("answers", len(self.item)):
                drawn["answer"] = pyro.sample("answer", Categorical(confusion[self.rater, drawn["label"][self.item]]))
            return drawn
        logs = confusion.log()
        each = logs.transpose(-1, -2).flatten(-3, -2).index_select(-2, self.rater * self.classes + _tensor(answer))
        each = each if answer_weight is None else each * _tensor(answer_weight)[:, None]
        joint = each.new_zeros((*each.shape[:-2], self.items, self.classes)).index_add(-2, self.item, each)
        joint = joint + prevalence.log()[..., None, :] + (0 if beside is None else beside)
        if label is not None:
            truth = _tensor(label)[:, None]
            joint = joint.masked_fill((truth >= 0) & (truth != torch.arange(self.classes)), -torch.inf)
        pyro.factor("answers", (joint.logsumexp(-1) * (1 if weight is None else _tensor(weight))).sum(-1))
        if known is not None:
            pyro.factor("known", (_tensor(known) * logs).sum((-3, -2, -1)))
        return drawn

    def parameters(self) -> "tuple[Tensor, Tensor]":
        """Sample the model's parameters. Under `pyro.condition`, this computes them from a posterior's sites.

        Returns
        -------
        prevalence : Tensor of shape (..., classes)
            The class distribution. Leading axes are those of the conditioned sites.
        confusion : Tensor of shape (..., raters, classes, classes)
            The probability of each answer (last axis) given the true class.
        """
        import torch
        from pyro.distributions import Dirichlet

        return self._site("prevalence", Dirichlet(torch.ones(self.classes, dtype=torch.float64))), self._confusion()

    def _confusion(self) -> Any:
        """Sample the hierarchy, and return the (raters, classes, answers) confusion matrices."""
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
            concentration = ERRORS_A_CLASS * (classes - 1) * typical[..., None, :, :]
            errors = self._site("errors", Dirichlet(concentration), raters, classes)
        # The errors of each true class cover only the other classes, so later columns move along by one.
        true = torch.arange(classes)[:, None]
        answered = torch.arange(classes)
        errors = errors[..., true, (answered - (answered > true).long()).clamp(max=classes - 2)]
        return torch.where(true == answered, hits, (1 - hits) * errors)

    def _hits(self) -> Any:
        """Sample the (raters, classes) hit rates, with a partly non-centred parameterisation.

        The hit rates of a rater with few answers are strongly correlated with their skill, which samplers handle badly.
        The site `hit_log_odds` therefore omits that part of the skill. The distribution of the rates is unchanged.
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
