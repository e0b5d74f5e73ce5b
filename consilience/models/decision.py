"""From probabilities to actions."""

from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.labelled import labels_variable
from consilience.core.wording import show
from consilience.models.data.costs import cost_matrix


def decide(result: xr.Dataset | xr.DataArray, cost: Any = None, abstain: float | None = None) -> xr.Dataset:
    """Choose in each row the label of least expected cost, `sum_true probability[true] * cost[true, label]`.

    Parameters
    ----------
    result : Dataset or DataArray
        From a fusion's `infer`; or one node of what `marginals` or a graph's `infer` returns, as `result["rain"]`.
    cost : optional
        By default a right answer costs 0 and a wrong one 1. Change some of those with a mapping `{(true, decided):
        cost}` or `{true: {decided: cost}}`, or `{true: cost}` for any error on that class. Or give a DataFrame or array
        with the true labels down the rows and the decided ones across.
    abstain : float, optional
        The cost of giving no answer. With the default costs, 0.1 abstains where the best probability is below 0.9.

    Returns
    -------
    Dataset
        Over `sample`: `decision` (None where it abstains), `abstained` and `expected_cost`.

    Examples
    --------
    >>> result = xr.Dataset({"probability": (("sample", "label"), [[0.2, 0.8]])}, {"label": ["ill", "well"]})
    >>> decide(result, cost={("ill", "well"): 10})["decision"].item()
    'ill'
    """
    if isinstance(result, xr.DataArray) and (states := {f"{result.name}_state", "label"}.intersection(result.dims)):
        result = xr.Dataset({"probability": result.rename(dict.fromkeys(states - {"label"}, "label"))})
    if not isinstance(result, xr.Dataset):
        raise TypeError(
            f"decide needs the Dataset that infer returns, or one node of it, not a {type(result).__name__}."
        )
    if "probability" not in result:
        nodes = [name for name in result if f"{name}_state" in result.dims]
        mend = f" Give it one node, as in result[{show(nodes[0])}]." if nodes else ""
        raise TypeError(f"decide needs the Dataset that a fusion's infer returns, with its probability.{mend}")
    if abstain is not None and (isinstance(abstain, bool) or not (isinstance(abstain, Real) and abstain >= 0)):
        raise ValueError(f"abstain is {show(abstain)}. Give the cost of giving no answer, a number such as 0.1.")
    probability = result["probability"].transpose(..., "label")
    labels = probability["label"].to_numpy()
    expected = probability.to_numpy() @ cost_matrix(cost, labels.tolist())
    least = expected.min(axis=-1)
    decision = labels[expected.argmin(axis=-1)]
    abstained = least > (np.inf if abstain is None else abstain)
    if abstain is not None:
        decision = np.where(abstained, None, decision)
        least = np.minimum(least, abstain)
    dimensions = tuple(map(str, probability.dims[:-1]))
    variables = {
        "decision": labels_variable(dimensions, np.asarray(decision)),
        "abstained": (dimensions, abstained),
        "expected_cost": (dimensions, least),
    }
    return xr.Dataset(variables, probability.drop_vars("label").coords)
