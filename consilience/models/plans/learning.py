"""Learn a policy from held-out reports, by backward induction with regressions (Longstaff and Schwartz 2001).

From the largest set of sources back to the smallest, the cost that each move really led to is regressed on what was
known before it. Each row then takes the move that the other rows say is best. So a source is worth what follows from
it, however many steps later.
"""

from collections.abc import Sequence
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

# With many sources, about so many (row, source, class) cells are replayed, but at least so many rows.
_CELLS, _FEWEST_ROWS = 400_000, 2000
# A category with at most this many states that is no vote, such as the light, may say which source to ask.
_CONTEXT_STATES = 16
_RIDGE = 0.1
_HALVINGS = 12
# At most this share of the price is kept in reserve.
_MOST_RESERVE = 0.025
# A mean of equal prices may exceed them by rounding, and must still fit a budget of that price.
_ROUNDING = 1e-9


class Outcome(NamedTuple):
    """A policy, and its mean price, accuracy and cost of mistakes on the held-out rows.

    What it `needs` of a budget is that price and half its standard error, since new rows will differ by chance.
    """

    policy: Policy
    spent: float
    needs: float
    accuracy: float
    mistakes: float


class _Set(NamedTuple):
    """A set of sources, and the regression on what is known there.

    `stopping` has each row's smoothed cost of mistakes, its price, whether it is right, and its real cost of mistakes.
    """

    price: float
    moves: Integers
    stopping: Floats
    features: Floats
    solver: Floats
    leverage: Floats
    final_features: Floats


class Planner:
    """Replays the labelled, held-out `reports` once for each set of sources, and then plans at any price of money."""

    def __init__(self, model: FittedModel, reports: Reports, prices: Prices, cost: Floats) -> None:
        shares = model.trust.class_shares
        reports = replace(reports, weights=reports.weights * (model.prior / shares)[reports.labels])
        if np.count_nonzero(~prices.free) > ALL_SUBSETS:
            reports = _thinned(reports, shares, max(_CELLS // reports.probabilities[:, 0].size, _FEWEST_ROWS))
        self._model = model
        self._cost = cost
        self._messages = Messages(model.parameters, reports)
        # What a plan pays is counted with the tables that it will really use, since whole states may change sides.
        final = Reports.of(reports.by_source, model.parameters.tables, shares).probabilities
        self._final = Messages(model.parameters, replace(reports, probabilities=final))
        self._weights = reports.weights / reports.weights.sum()
        # Half of each row's label gives way to the posterior of all sources, which is as true and less noisy.
        self._truth = np.eye(len(shares))[reports.labels]
        self._smooth = (self._truth + self._fused(np.ones(len(model.sources), dtype=bool))) / 2
        self.sets, stops = routes(self._messages, prices, self._log_loss)
        # A step leads from a set to one that holds it and one source more.
        steps = ~(self.sets @ ~self.sets.T) & (self.sets.sum(axis=1) == self.sets.sum(axis=1)[:, None] + 1)
        self._parts: list[_Set] = []
        for asked, may_stop, step in zip(self.sets, stops, steps, strict=True):
            moves = np.append(STOP, np.flatnonzero(step)) if may_stop else np.flatnonzero(step)
            self._parts.append(self._prepared(asked, float(prices.spent(asked)), moves))
        self._stopping = np.hstack([part.stopping for part in self._parts])

    def alone(self, source: int) -> float:
        """Return the accuracy of one source, with the prior where it is missing."""
        reports, prior = self._messages.reports, self._model.prior
        fused = np.exp(self._messages.alone[source] * reports.present[source, :, None]) * prior
        return float(self._weights @ ((fused @ self._cost).argmin(axis=1) == reports.labels))

    def at(self, money: float, first: int | None = None) -> Outcome:
        """Minimise mistakes plus `money` times the price. `first` fixes the first move."""
        moves = [part.moves for part in self._parts]
        weights = [np.zeros((1, 1))] * len(self._parts)
        moves[0] = moves[0] if first is None else np.array([first])
        # For each set, where each row ends up from there, as a position in the flat (sets, rows) arrays: first when
        # it is held out, and then under the final tables.
        ends = dict[int, Integers]()
        rows = np.tile(np.arange(len(self._weights)), (2, 1))
        total = self._stopping[0] + money * self._stopping[1]
        for at, part in reversed(list(enumerate(self._parts))):
            options = [at * rows.shape[1] + rows if move == STOP else ends[move] for move in moves[at].tolist()]
            ends[at] = options[0]
            if len(options) > 1:
                costs = np.array([total[option[0]] for option in options[1:]]) - total[options[0][0]]
                weights[at] = np.pad(part.solver @ costs.T, [(0, 0), (1, 0)])
                # Each row chooses by a regression without it. Where nothing is known yet, all must choose alike.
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
        return Outcome(
            policy, spent, (spent + error) * (1 - _ROUNDING), right @ self._weights, mistakes @ self._weights
        )

    def within(self, budget: float) -> Outcome:
        """Return the best policy that keeps the budget.

        All rows make the same first move, so the price jumps where that changes. Both sides of a jump are tried, and
        so are the cheapest source and the best that the budget can buy by itself.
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

    def prices_of_money(self, count: int) -> Floats:
        """Return prices from one at which nearly nothing is bought to one at which all that helps is."""
        prices = np.array([part.price for part in self._parts])
        if not prices.any():
            return np.ones(1)
        mistake = np.abs(self._cost).max()
        return np.geomspace(2 * mistake / prices[prices > 0].min(), 1e-4 * mistake / prices.max(), count)

    def _bisected(self, budget: float, first: int | None) -> tuple[Outcome, Outcome | None]:
        """Return the outcomes just within the budget, if any is, and just over it."""
        dear, cheap = self.prices_of_money(2)[[0, -1]]
        within, over = self.at(dear, first), self.at(cheap, first)
        if over.needs <= budget:
            return over, None
        if within.needs > budget:
            return within, within
        for _ in range(_HALVINGS):
            money = np.sqrt(dear * cheap)
            middle = self.at(money, first)
            if middle.needs <= budget:
                within, dear = middle, money
            else:
                over, cheap = middle, money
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
                known = context(self._model, reports.by_source, asked[:, None])
                described = final = features(probability, self._cost, known)
                if not self._model.trust.is_classifier[asked].all():
                    final = features(
                        self._model.fused(self._final, reports.present & asked[:, None]), self._cost, known
                    )
        weighted = described.T * (self._weights * len(self._weights))
        solver = np.linalg.solve(weighted @ described + _RIDGE * np.diag(np.arange(len(weighted)) > 0), weighted)
        leverage = (described.T * solver).sum(axis=0)
        return _Set(price, moves, stopping, described.T.copy(), solver, leverage, final.T.copy())


def context_sources(model: FittedModel) -> list[int]:
    """Return the positions of the small categories that are no votes."""
    classes = set(model.classes.tolist())
    return [
        at
        for at, source in enumerate(model.sources.values())
        if 0 < len(source.states_ or ()) <= _CONTEXT_STATES
        and not (source.ordered or source.graded_levels or classes.intersection(source.states_ or ()))
    ]


def context(
    model: FittedModel, reports: Sequence[Report] | dict[int, Report], asked: Booleans, rows: int = 0
) -> Floats:
    """Return the one-hot states of the `context_sources`, where the (sources, rows) array says they were `asked`."""
    sources = list(model.sources.values())
    parts = [np.empty((rows or len(reports[0].values), 0))]
    for at in context_sources(model):
        parts.append((reports[at].values[:, None] == np.arange(len(sources[at].states_ or ()))) & asked[at, :, None])
    return np.hstack(parts)


def _thinned(reports: Reports, shares: Floats, rows: int) -> Reports:
    """Draw about so many rows. A rare class is drawn more often than its share, and weighed down again."""
    favour = reports.weights * shares[reports.labels] ** -0.5
    chances = np.clip(favour * rows / favour.sum(), 1e-12, 1) if rows < len(favour) else np.ones(len(favour))
    drawn = np.random.default_rng(0).random(len(chances)) < chances
    return replace(reports, weights=reports.weights / chances).take(drawn)
