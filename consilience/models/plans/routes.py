"""Choose the sets of sources through which a plan may pass. Each has one source more than some other."""

from collections.abc import Callable
from itertools import product

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.models.plans.prices import Prices
from consilience.models.trust.messages import Messages

# With at most this many priced sources, every subset is tried.
ALL_SUBSETS = 5
# With more sources, a plan may stop only after these numbers of priced ones, which grow geometrically.
_STOPS = np.unique(np.round(1.35 ** np.arange(30)))
# Forward selection ranks the sources by their gain divided by each of these powers of their price.
_PRICE_POWERS = 0.0, 0.5, 1.0


def routes(messages: Messages, prices: Prices, loss: Callable[[Booleans], float]) -> tuple[Booleans, Booleans]:
    """Return the (sets, sources) sets, smallest first, and whether a plan may stop at each.

    With many sources, the sets are the prefixes of a few orderings. Three come from forward selection, which skips
    redundant sources. One ranks the sources by the `loss` without each, which favours those that help only in
    combination.
    """
    free = prices.free
    priced = np.flatnonzero(~prices.free)
    if len(priced) <= ALL_SUBSETS:
        sets = np.tile(free, (2 ** len(priced), 1))
        sets[:, priced] = list(product([False, True], repeat=len(priced)))
        return sets[np.argsort(sets.sum(axis=1), kind="stable")], np.ones(len(sets), dtype=bool)
    singles = np.eye(len(free), dtype=bool)
    missed = np.array([loss(~singles[source]) for source in priced]) - loss(np.ones(len(free), dtype=bool))
    orders = [_by_explained(messages, prices, price_power) for price_power in _PRICE_POWERS]
    orders.append(priced[np.argsort(-missed / np.sqrt(prices.spent(singles[priced])), kind="stable")].tolist())
    # The orderings may all start with an expensive source, but a small budget must be able to buy something.
    orders.append([min(orders[0], key=lambda source: float(prices.spent(singles[source])))])
    sets = np.unique(
        np.vstack([free, *(free | singles[order].cumsum(axis=0).astype(bool) for order in orders)]), axis=0
    )
    sets = sets[np.argsort(sets.sum(axis=1), kind="stable")]
    bought = (sets & ~free).sum(axis=1)
    return sets, np.isin(bought, [0, *_STOPS, len(priced)])


def _by_explained(messages: Messages, prices: Prices, price_power: float) -> list[int]:
    """Order the priced sources by forward selection, in a regression of the class on their probabilities."""
    reports, shares = messages.reports, messages.parameters.trust.class_shares
    columns = np.concatenate([np.exp(messages.alone) * shares, np.eye(len(shares))[None, reports.labels]]) - shares
    columns[:-1] *= reports.present[..., None]
    columns = (columns * np.sqrt(reports.weights)[:, None]).reshape(len(columns), -1)
    moments: Floats = columns @ columns.T
    ridge = 1e-6 * moments[-1, -1] + 1e-300
    asked = np.zeros(len(columns) - 1, dtype=bool)
    order = []
    while not asked.all():
        added = prices.spent(asked | np.eye(len(asked), dtype=bool)) - prices.spent(asked)
        gain = moments[-1, :-1] ** 2 / (np.diag(moments)[:-1] + ridge) / np.maximum(added, 1e-9) ** price_power
        source = int(np.where(asked, -1, np.where(added > 0, gain, np.inf)).argmax())
        moments = moments - np.outer(moments[source], moments[source]) / (moments[source, source] + ridge)
        asked[source] = True
        order.append(source)
    return [source for source in order if not prices.free[source]]
