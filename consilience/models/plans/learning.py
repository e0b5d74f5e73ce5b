"""Learn a policy from out-of-fold reports, by backward induction with regressions (Longstaff and Schwartz 2001).

A state is the set of sources that have been asked, and a move either stops or asks one more. From the largest set back
to the smallest, the cost that each move led to in each row is regressed on what was known before it. Each row then
takes the move that is best under the leave-one-out regression. A source's value thus includes all later moves.

A budget is met by bisection on a Lagrange multiplier, which converts prices into the unit of the cost of mistakes.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.model import FittedModel
from consilience.models.plans.policy import STOP, Policy, features
from consilience.models.plans.prices import Prices
from consilience.models.plans.routes import ALL_SUBSETS, routes
from consilience.models.trust.messages import Messages
from consilience.models.trust.reports import Report, Reports

# With many sources, the rows are subsampled to about this many (row, source, class) cells, but no fewer rows than this.
_CELLS, _FEWEST_ROWS = 400_000, 2000
# A category that is not a vote, such as the lighting, is a feature of the policy if it has at most this many states.
_CONTEXT_STATES = 16
_RIDGE = 0.1
_BISECTIONS = 12
# The safety margin under a budget is at most this fraction of the mean price.
_MOST_RESERVE = 0.025
# A mean of equal prices may exceed them by rounding, and must still fit a budget of that price.
_ROUNDING = 1e-9


class Outcome(NamedTuple):
    """A policy, with its mean price `spent`, its accuracy and its mean cost of mistakes on the validation sample.

    `needs` is the budget that it requires: the mean price plus half its standard error, since new rows differ by
    chance.
    """

    policy: Policy
    spent: float
    needs: float
    accuracy: float
    mistakes: float


class _Set(NamedTuple):
    """A set of asked sources, with the ridge regression on what is known there.

    `stopping` is (4, rows). If a row stops here, these are its smoothed cost of mistakes, its price, whether it is
    right, and its actual cost of mistakes. `features` use the out-of-fold tables, and `final_features` those fitted on
    all rows.
    """

    price: float
    moves: Integers
    stopping: Floats
    features: Floats
    solver: Floats
    leverage: Floats
    final_features: Floats


class Planner:
    """Fuses the labelled, out-of-fold `reports` once for each set of sources, and then plans for any multiplier."""

    def __init__(self, model: FittedModel, reports: Reports, prices: Prices, cost: Floats) -> None:
        shares = model.trust.class_shares
        reports = replace(reports, weights=reports.weights * (model.prior / shares)[reports.labels])
        if np.count_nonzero(~prices.free) > ALL_SUBSETS:
            reports = _thinned(reports, shares, max(_CELLS // reports.probabilities[:, 0].size, _FEWEST_ROWS))
        self._model = model
        self._cost = cost
        self._messages = Messages(model.parameters, reports)
        # Spending is estimated with the final tables, since all rows in one state may take another move under those.
        final = Reports.of(reports.by_source, model.parameters.tables, shares).probabilities
        self._final = Messages(model.parameters, replace(reports, probabilities=final))
        self._weights = reports.weights / reports.weights.sum()
        # The target is the mean of the label and the posterior given all sources, which reduces its variance.
        self._truth = np.eye(len(shares))[reports.labels]
        self._smooth = (self._truth + self._fused(np.ones(len(model.sources), dtype=bool))) / 2
        self.sets, stops = routes(self._messages, prices, self._log_loss)
        # A step leads from a set to a superset with one more source.
        steps = ~(self.sets @ ~self.sets.T) & (self.sets.sum(axis=1) == self.sets.sum(axis=1)[:, None] + 1)
        self._parts: list[_Set] = []
        for asked, may_stop, step in zip(self.sets, stops, steps, strict=True):
            moves = np.append(STOP, np.flatnonzero(step)) if may_stop else np.flatnonzero(step)
            self._parts.append(self._prepared(asked, float(prices.spent(asked)), moves))
        self._stopping = np.hstack([part.stopping for part in self._parts])

    def alone(self, source: int) -> float:
        """Return the accuracy of one source as the only one, with the prior where it is missing."""
        reports, prior = self._messages.reports, self._model.prior
        fused = np.exp(self._messages.alone[source] * reports.present[source, :, None]) * prior
        return float(self._weights @ ((fused @ self._cost).argmin(axis=1) == reports.labels))

    def at(self, multiplier: float, first: int | None = None) -> Outcome:
        """Minimise the cost of mistakes plus `multiplier` times the price. `first` fixes the first move."""
        moves = [part.moves for part in self._parts]
        weights = [np.zeros((1, 1))] * len(self._parts)
        moves[0] = moves[0] if first is None else np.array([first])
        # For each set, where each row stops if it starts there, as a position in the flat (sets, rows) arrays. The
        # first line uses the out-of-fold tables, and the second the final ones.
        ends = dict[int, Integers]()
        rows = np.tile(np.arange(len(self._weights)), (2, 1))
        total = self._stopping[0] + multiplier * self._stopping[1]
        for at, part in reversed(list(enumerate(self._parts))):
            options = [at * rows.shape[1] + rows if move == STOP else ends[move] for move in moves[at].tolist()]
            ends[at] = options[0]
            if len(options) > 1:
                costs = np.array([total[option[0]] for option in options[1:]]) - total[options[0][0]]
                weights[at] = np.pad(part.solver @ costs.T, [(0, 0), (1, 0)])
                # Each row chooses by the leave-one-out prediction. With no features, all rows must choose the same
                # move.
                held_out = weights[at].T[1:] @ part.features - part.leverage * (len(part.features) > 1) * costs
                predicted = np.stack([held_out, weights[at].T[1:] @ part.final_features], axis=1)
                least = np.zeros(1)
                for option, cost in zip(options[1:], predicted, strict=True):
                    ends[at] = np.where(cost < least, option, ends[at])
                    least = np.minimum(cost, least)
        end_held_out, end_final = ends[0]
        prices = self._stopping[1, end_final]
        right, mistakes = self._stopping[2:].take(end_held_out, axis=1)
        spent = prices @ self._weights
        policy = Policy(sets=self.sets, moves=tuple(moves), weights=tuple(weights))
        error = min(float(np.linalg.norm((prices - spent) * self._weights)) / 2, _MOST_RESERVE * spent)
        needs = (spent + error) * (1 - _ROUNDING)
        return Outcome(policy, spent, needs, right @ self._weights, mistakes @ self._weights)

    def within(self, budget: float) -> Outcome:
        """Return the best policy that stays within the budget.

        All rows make the same first move, so the mean price jumps where that move changes. The first moves on both
        sides of the jump are tried, and so are the cheapest source and the best single source that the budget can buy.
        """
        best, over = self._bisected(budget, None)
        if over is None or self._parts[0].features.shape[0] > 1:
            return best
        firsts = {int(one.policy.moves[0][one.policy.weights[0].argmin()]) for one in (best, over)}
        prices = {move: self._parts[move].price for move in self._parts[0].moves[1:].tolist()}
        affordable = [move for move, price in prices.items() if price * (1 - _ROUNDING) <= budget]
        by_mistakes = sorted(affordable, key=lambda move: self._parts[move].stopping[0] @ self._weights)
        firsts |= {min(prices, key=prices.__getitem__), *by_mistakes[:1]}
        tried = [self._bisected(budget, first)[0] for first in sorted(firsts - {STOP})]
        kept = [one for one in [best, *tried] if one.needs <= budget]
        return min(kept, key=lambda one: one.mistakes)

    def multipliers(self, count: int) -> Floats:
        """Return multipliers from one at which almost nothing is bought to one at which all that helps is bought."""
        prices = np.array([part.price for part in self._parts])
        if not prices.any():
            return np.ones(1)
        mistake = np.abs(self._cost).max()
        return np.geomspace(2 * mistake / prices[prices > 0].min(), 1e-4 * mistake / prices.max(), count)

    def _bisected(self, budget: float, first: int | None) -> tuple[Outcome, Outcome | None]:
        """Return the outcomes just within the budget, if any is, and just over it."""
        high, low = self.multipliers(2)[[0, -1]]
        within, over = self.at(high, first), self.at(low, first)
        if over.needs <= budget:
            return over, None
        if within.needs > budget:
            return within, within
        for _ in range(_BISECTIONS):
            multiplier = np.sqrt(high * low)
            middle = self.at(multiplier, first)
            if middle.needs <= budget:
                within, high = middle, multiplier
            else:
                over, low = middle, multiplier
            if within.needs > 0.995 * budget:
                break
        return within, over

    def _fused(self, asked: Booleans) -> Floats:
        return self._model.fused(self._messages, self._messages.reports.present & asked[:, None])

    def _log_loss(self, asked: Booleans) -> float:
        return float(-self._weights @ np.log((self._fused(asked) * self._truth).sum(axis=1) + 1e-6))

    def _prepared(self, asked: Booleans, price: float, moves: Integers) -> _Set:
        reports = self._messages.reports
        described = np.ones((len(self._weights), 1))
        stopping = np.zeros((4, len(described)))
        final = described
        if STOP in moves:
            probability = self._fused(asked)
            decided = (probability @ self._cost).argmin(axis=1)
            mistakes = [(beliefs * self._cost.T[decided]).sum(axis=1) for beliefs in (self._smooth, self._truth)]
            stopping = np.array([mistakes[0], np.full(len(decided), price), decided == reports.labels, mistakes[1]])
            if asked.any() and len(moves) > 1:
                known = context(self._model, dict(enumerate(reports.by_source)), asked[:, None], len(decided))
                described = final = features(probability, self._cost, known)
                if not self._model.trust.is_classifier[asked].all():
                    refitted = self._model.fused(self._final, reports.present & asked[:, None])
                    final = features(refitted, self._cost, known)
        weighted = described.T * (self._weights * len(self._weights))
        solver = np.linalg.solve(weighted @ described + _RIDGE * np.diag(np.arange(len(weighted)) > 0), weighted)
        leverage = (described.T * solver).sum(axis=0)
        return _Set(price, moves, stopping, described.T.copy(), solver, leverage, final.T.copy())


def context_sources(model: FittedModel) -> list[int]:
    """Return the positions of the categories with few states that are not votes."""
    classes = set(model.classes.tolist())
    return [
        at
        for at, source in enumerate(model.sources.values())
        if 0 < len(source.states_ or ()) <= _CONTEXT_STATES
        and not (source.ordered or source.graded_levels or classes.intersection(source.states_ or ()))
    ]


def context(model: FittedModel, reports: Mapping[int, Report], asked: Booleans, rows: int) -> Floats:
    """Return the one-hot states of the `context_sources`, where the (sources, rows) array says they were `asked`."""
    sources = list(model.sources.values())
    parts = [np.empty((rows, 0))]
    for at in context_sources(model):
        parts.append((reports[at].values[:, None] == np.arange(len(sources[at].states_ or ()))) & asked[at, :, None])
    return np.hstack(parts)


def _thinned(reports: Reports, shares: Floats, rows: int) -> Reports:
    """Subsample about `rows` rows. Rare classes are oversampled, and importance weights undo that."""
    favour = reports.weights * shares[reports.labels] ** -0.5
    chances = np.clip(favour * rows / favour.sum(), 1e-12, 1) if rows < len(favour) else np.ones(len(favour))
    drawn = np.random.default_rng(0).random(len(chances)) < chances
    return replace(reports, weights=reports.weights / chances).take(drawn)
