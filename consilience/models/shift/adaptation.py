"""Implement `adapt`: make a fusion for a batch of new rows, from few or no labels.

Label shift changes only the prior. If sources have drifted, co-training gives the batch pseudo-labels, and an ordinary
fusion is learned from those. The pseudo-labels are then discarded, so that no accuracy is reported against them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Final, NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import log_softmax

from consilience.core.numerics import MISSING, Floats, Integers
from consilience.core.records import stored
from consilience.core.wording import listing
from consilience.models.constants import CLEAR_GAIN, NOTABLE_SHARE, RARE_SHARE, TELLING_ROWS
from consilience.models.data.training import Training
from consilience.models.learning.rows import TrainingRows, count_rows
from consilience.models.learning.significance import wins
from consilience.models.learning.state import TrainingState
from consilience.models.learning.updating import SELF_SUFFICIENT_ROWS
from consilience.models.model import FittedModel
from consilience.models.shift.cotraining import MOST_FEATURES, CoTrainer, features_of
from consilience.models.shift.detection import (
    Baseline,
    Finding,
    Shift,
    balancing_ratios,
    posterior_of,
    sample,
    with_mix,
)
from consilience.models.trust.messages import LEAST_MESSAGE, Messages
from consilience.models.trust.reports import Report, Reports

Fitted = tuple[FittedModel, TrainingState]

#: The fusion is learned from at most this many pseudo-labelled rows.
MOST_PSEUDO_LABELS: Final = 1000
#: Co-training is first tried on this many held-out training rows.
TRIAL_ROWS: Final = 500
#: The trial starts from good answers, so on a drifted batch co-training may lose this many times as much accuracy.
TRIAL_OPTIMISM: Final = 3.0
#: The halves of the sources must agree this well in the trial, by Cohen's kappa.
LEAST_KAPPA: Final = 0.5
#: A class with fewer pseudo-labelled rows than this is padded with training rows, so that it is not forgotten.
FEWEST_CLASS_ROWS: Final = 5
#: The prior standard deviation of the change in each class's intercept, when that is estimated from labels.
INTERCEPT_SD: Final = 0.6

_LEAST_POWER = 0.1


@stored(prior="classes")
@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """What `adapt` found, and what is needed to adapt again.

    Attributes
    ----------
    shift, moved
        The kind of shift, and the names of the sources that have drifted.
    followed : bool
        Whether the fusion was changed to suit it.
    prior : (classes,) array
        The prior before any adaptation.
    origin : (model, state) or None
        The fusion that was learned from true labels, if this one was learned from pseudo-labels.
    labels : (rows,) integer array or None
        In that case, the true label of each row of the validation sample, or -1.
    """

    shift: Shift
    moved: tuple[str, ...] = ()
    followed: bool = True
    prior: Floats
    origin: tuple[FittedModel, TrainingState] | None = None
    labels: Any = None

    def in_words(self) -> str:
        """Describe the finding and the action in a sentence."""
        if self.shift == "none":
            return "The rows are like those of training, so nothing was adapted."
        if self.shift == "classes":
            return (
                "The sources are unchanged, but the class distribution is new (label shift). The prior now follows it."
            )
        if self.followed:
            return f"The reports of {listing(self.moved)} have drifted since training. The fusion was adapted to them."
        return (
            f"The reports of {listing(self.moved)} have drifted since training, but the sources' agreement is too weak "
            "to follow that safely. Label the rows that to_label picks, and adapt with those labels."
        )


def unadapted(model: FittedModel, state: TrainingState) -> Fitted:
    """Return the fusion as it was learned from true labels, before any adaptation."""
    if (adaptation := state.adaptation) is None:
        return model, state
    return adaptation.origin or (with_prior(model, adaptation.prior), replace(state, adaptation=None))


def with_prior(model: FittedModel, prior: Floats) -> FittedModel:
    """Return the model with a new class prior, in its network and in any chain."""
    return replace(model.with_tables({0: prior}), chain=model.chain and model.chain.with_prior(prior))


def rows_of(reports: list[Report], labels: Integers, model: FittedModel, state: TrainingState) -> TrainingRows:
    """Return the counts and the reports of some rows, all with weight 1."""
    weights, seed = np.ones(len(labels)), state.settings.seed
    training = Training(
        classes=model.classes, labels=labels, weights=weights, seed=seed, class_shares=state.class_shares
    )
    return count_rows(reports, state.priors, training)


@dataclass(frozen=True)
class View:
    """A fusion's reports and answers on the `rows` of a batch. A row without a label has the label -1."""

    model: FittedModel
    state: TrainingState
    rows: TrainingRows

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline.of(self.model, self.state)

    @cached_property
    def reports(self) -> Reports:
        # No fold is left out of the tables, so merging the folds saves time.
        return self.state.held_out(replace(self.rows, folds=0 * self.rows.folds), counted=False)

    @cached_property
    def posterior(self) -> Floats:
        return posterior_of(self.model, self.reports)

    @cached_property
    def finding(self) -> Finding:
        return self.baseline.examine(self.reports, self.posterior)

    @property
    def moved(self) -> tuple[str, ...]:
        return tuple(compress(self.model.sources, self.finding.moved))

    @cached_property
    def trainer(self) -> CoTrainer:
        return CoTrainer.of(self.baseline)

    @cached_property
    def features(self) -> Floats:
        return features_of(self.reports, self.baseline)

    def is_worth_cotraining(self) -> bool:
        """Compare the apparent loss of accuracy on the batch with what co-training loses on held-out training rows.

        Co-training needs each half of the sources to be fairly accurate separately, which that trial checks.
        """
        baseline = self.baseline
        sources, classes = len(self.model.sources), len(self.model.classes)
        if sources * classes > MOST_FEATURES or min(len(self.posterior), 2 * len(baseline.weights)) < TELLING_ROWS:
            return False
        if self._depends_on_readings():
            return False
        # A batch comes from one time or place. The trial imitates that by taking the first rows of each class.
        share = min(TRIAL_ROWS / len(baseline.weights), 0.5)
        classes_of = baseline.memberships.argmax(axis=1)
        by_class = [np.flatnonzero(classes_of == label) for label in range(classes)]
        rows = np.concatenate([own[: int(np.ceil(share * len(own)))] for own in by_class])
        posterior, memberships = baseline.posterior[rows], baseline.memberships[rows]
        features = features_of(baseline.reports.take(rows), baseline)
        tried, kappa = self.trainer.soft_labels(features, [posterior], np.full(len(rows), MISSING))
        usual, cotrained = (memberships[np.arange(len(rows)), p.argmax(axis=1)].mean() for p in (posterior, tried))
        confidence_drop = posterior.max(axis=1).mean() - self.posterior.max(axis=1).mean()
        if (
            sources > 1
            and kappa > LEAST_KAPPA
            and max(confidence_drop / TRIAL_OPTIMISM, RARE_SHARE) > usual - cotrained
        ):
            return True
        if not (known := self.rows.labels >= 0).any():
            return False
        # If labels show a significant loss of accuracy, co-training is worth its risk even with weak sources.
        lost = usual - np.mean(self.posterior[known].argmax(axis=1) == self.rows.labels[known])
        return bool(lost - CLEAR_GAIN * np.sqrt(usual * (1 - usual) / known.sum()) > max(usual - cotrained, 0))

    def _depends_on_readings(self) -> bool:
        """Tell whether most of the fusion's gain in accuracy comes from a term on the raw readings.

        Co-training sees only the reports. It cannot replace such a term, and would learn its pseudo-labels as noise.
        """
        baseline = self.baseline
        if not self.model.numeric:
            return False
        posteriors = baseline.posterior, self._without_readings(baseline.reports)
        rows = np.arange(len(baseline.weights))
        with_term, without = (baseline.memberships[rows, p.argmax(axis=1)].mean() for p in posteriors)
        return bool(with_term - without > max(without - baseline.mix.max(), NOTABLE_SHARE))

    def is_harmed_by_readings(self) -> bool:
        """Tell whether a term on the raw readings significantly raises the log loss of the labelled rows."""
        known = np.flatnonzero(self.rows.labels >= 0)
        if not (self.model.numeric and len(known)):
            return False
        posteriors = self.posterior, self._without_readings(self.reports)
        with_term, without = (np.log(p[known, self.rows.labels[known]] + LEAST_MESSAGE) for p in posteriors)
        return wins(without - with_term, np.ones(len(known)))

    def _without_readings(self, reports: Reports) -> Floats:
        return posterior_of(self.model, replace(reports, numbers={}))

    def soft_labels(self, starts: Sequence[Floats] = ()) -> Floats:
        """Co-train from several starts: the fusion's posterior, the same with balanced classes, and any `starts`."""
        balanced = with_mix(self.posterior, balancing_ratios(self.posterior, self.baseline.mix))
        return self.trainer.soft_labels(self.features, [self.posterior, balanced, *starts], self.rows.labels)[0]

    def prior_by_labels(self) -> Floats:
        """Return the prior from class intercepts refitted to the labelled rows, even if selected by their readings."""
        known = self.rows.labels >= 0
        logs = np.log(self.posterior[known] + 1e-12)
        truth = np.eye(logs.shape[1])[self.rows.labels[known]]
        centre = np.log(self.finding.prior / self.state.class_shares + 1e-12)

        def loss(intercepts: Floats) -> tuple[float, Floats]:
            fitted = log_softmax(logs + intercepts, axis=1)
            pull = (intercepts - centre) / INTERCEPT_SD**2
            gradient = pull + (np.exp(fitted) - truth).sum(axis=0)
            return pull @ (intercepts - centre) / 2 - (truth * fitted).sum(), gradient

        return with_mix(self.state.class_shares[None], np.exp(minimize(loss, centre, jac=True, method="L-BFGS-B").x))[0]


class Adapter(NamedTuple):
    """The steps of `adapt` that depend on the estimator and the batch.

    `learn` makes a fusion from a state, `update` adds the batch's labelled rows to a fusion, and `view` applies a
    fusion to the batch.
    """

    learn: Callable[[TrainingState, Any], Fitted]
    update: Callable[[FittedModel, TrainingState], Fitted]
    view: Callable[[FittedModel, TrainingState], View]

    def adapted(self, model: FittedModel, state: TrainingState) -> Fitted:
        """Return the adapted model and state."""
        origin = self.view(*unadapted(model, state))
        labelled = int(np.count_nonzero(origin.rows.labels >= 0))
        record = Adaptation(shift=origin.finding.shift, moved=origin.moved, prior=origin.model.prior)
        current = View(model, state, origin.rows) if state.adaptation and state.adaptation.origin else None
        if record.shift == "sources" and current and not labelled and current.finding.shift != "sources":
            # The rows are like the last batch, so what was learned from that still holds.
            record = replace(state.adaptation, moved=record.moved)
            return with_prior(model, current.finding.prior), replace(state, adaptation=record)

        is_supervised = labelled >= min(SELF_SUFFICIENT_ROWS, max(len(origin.rows.labels) / 2, TELLING_ROWS))
        # With enough labels a source may be refitted, which can correct drift that new trust alone cannot.
        updated = self.view(*self.update(origin.model, origin.state)) if labelled >= TELLING_ROWS else origin
        if record.shift == "sources" and not is_supervised and updated.is_worth_cotraining():
            starts = [posterior_of(model, current.reports)] if current else []
            return cotrained(updated, starts, record, self.learn)
        model, state = updated.model, updated.state
        if 0 < labelled < TELLING_ROWS:
            model, state = self.update(model, state)
        if record.shift == "sources" and updated.is_harmed_by_readings():
            # The covariance term has drifted, and these few labels cannot refit it, so it is removed.
            model, state = self.learn(replace(state, settings=replace(state.settings, joint=False)), model.sources)
            model = replace(model, reader=updated.model.reader)
        if record.shift == "sources" and model.numeric != updated.model.numeric:
            updated = self.view(model, state)
        record = replace(record, prior=model.prior, followed=record.shift != "sources" or labelled > 0)
        if record.shift == "sources" and labelled:
            model = with_prior(model, updated.prior_by_labels())
        elif record.shift != "none":
            model = with_prior(model, updated.finding.prior)
        return model, replace(state, adaptation=record)


def cotrained(view: View, starts: list[Floats], record: Adaptation, learn: Callable[..., Fitted]) -> Fitted:
    """Label the rows by co-training, and learn a fusion from those pseudo-labels."""
    labels, posterior = view.rows.labels, view.posterior
    soft = view.soft_labels(starts)
    pseudo_labels = soft.argmax(axis=1)
    # The number of rows is tied to the size of training, so that adapting takes about as long as fitting did.
    most = int(np.clip(2 * len(view.state.rows.labels), TRIAL_ROWS, MOST_PSEUDO_LABELS))
    chosen = np.union1d(np.flatnonzero(labels >= 0), sample(len(labels), most))
    rows = rows_of(list(view.rows.take(chosen).reports), pseudo_labels[chosen], view.model, view.state)
    fillers = _fillers(view, rows.class_counts)
    base = view.state.without_imputed()
    state = replace(
        base,
        rows=rows + fillers,
        priors={at: replace(prior, borrowed=None) for at, prior in base.priors.items()},
        settings=replace(base.settings, changed=True, joint=False),
        pending=0,
    )
    known = np.append(labels[chosen], np.full(len(fillers.labels), MISSING))
    model, kept = learn(state, view.model.sources)
    model = replace(model, reader=view.model.reader, chain=view.model.chain)
    model = with_prior(model, kept.class_shares)
    # Pseudo-labels are easy to fit, which would make the fusion overconfident. Its confidence is capped at a weighted
    # mean of co-training's and the earlier fusion's. More true labels give co-training more weight.
    earlier_weight = 0.5 / (1 + 2 * np.count_nonzero(labels >= 0) / len(model.classes))
    confidence = (soft + earlier_weight * (posterior - soft))[np.arange(len(soft)), pseudo_labels].mean()
    model = _with_confidence_at_most(confidence, model, kept, View(model, kept, view.rows).reports)
    # If the rows were thinned, the true labels can no longer be matched to them.
    known = known if len(known) == len(kept.rows.labels) else np.full(len(kept.rows.labels), MISSING)
    record = replace(record, prior=view.model.prior, origin=(view.model, view.state), labels=known)
    unlabelled = replace(kept.rows, labels=np.full(len(known), MISSING))
    return model, replace(kept, rows=unlabelled, adaptation=record)


def _fillers(view: View, counts: Floats) -> TrainingRows:
    """Return some training rows of each class that has too few."""
    positions = sample(len(view.state.rows.labels))
    labels = view.baseline.memberships.argmax(axis=1)
    wanted = np.maximum(FEWEST_CLASS_ROWS - counts.astype(int), 0)
    rows = np.concatenate([np.flatnonzero(labels == label)[:count] for label, count in enumerate(wanted)])
    return rows_of(list(view.state.rows.take(positions[rows]).reports), labels[rows], view.model, view.state)


def _with_confidence_at_most(
    confidence: float, model: FittedModel, state: TrainingState, reports: Reports
) -> FittedModel:
    """Temper the model until its mean confidence on the `reports` is at most `confidence`."""

    def tempered(power: float) -> FittedModel:
        if (rule := model.belief) is not None:
            if rule.calibration is None:
                return model
            scale, slope, *bias = rule.calibration
            calibration = np.array([scale + np.log(power), slope, *np.multiply(bias, power)])
            return replace(model, belief=replace(rule, calibration=calibration))
        powers = np.where(np.isnan(state.settings.nu), power, 1)
        trust = model.trust
        trust = replace(trust, nu_all=trust.nu_all * powers, nu_few=trust.nu_few * powers)
        # The prior is tempered with the evidence, so that no decision changes.
        prior = model.prior ** powers.max()
        return with_prior(replace(model, trust=trust), prior / prior.sum())

    def excess(power: float) -> float:
        trial = tempered(power)
        return trial.fused(Messages(trial.parameters, reports), reports.present).max(axis=1).mean() - confidence

    if excess(1.0) <= 0:
        return model
    return tempered(_LEAST_POWER if excess(_LEAST_POWER) >= 0 else brentq(excess, _LEAST_POWER, 1.0, xtol=0.01))


def with_more_labels(
    model: FittedModel, state: TrainingState, new: TrainingRows, learn: Callable[..., Fitted]
) -> Fitted:
    """Co-train a pseudo-labelled fusion again, on its validation sample and some `new` labelled rows."""
    record = state.adaptation
    rows = replace(state.rows, labels=record.labels) + new
    rows = rows.take(np.union1d(np.flatnonzero(rows.labels >= 0), sample(len(rows.labels))))
    origin, origin_state = record.origin
    return cotrained(View(origin, origin_state, rows), [View(model, state, rows).posterior], record, learn)
