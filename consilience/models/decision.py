"""Turn probabilities into decisions of least expected cost."""

from numbers import Real

import numpy as np
import xarray as xr

from consilience.core.aliases import Costs
from consilience.core.labelled import labels_variable
from consilience.core.wording import show
from consilience.models.data.costs import cost_matrix


def decide(result: xr.Dataset | xr.DataArray, cost: "Costs | None" = None, abstain: float | None = None) -> xr.Dataset:
    """Choose in each row the label of least expected cost, `sum_true probability[true] * cost[true, label]`.

    Parameters
    ----------
    result : Dataset or DataArray
        The result of a fusion's `infer`. It may also be one node of the result of `marginals` or of a graph's `infer`,
        such as `result["rain"]`.
    cost : mapping, or DataFrame or array of shape (classes, classes), optional
        By default a right answer costs 0 and a wrong one 1. A mapping changes some of those costs. It is `{(true,
        decided): cost}`, `{true: {decided: cost}}`, or `{true: cost}` for any error on that class. A DataFrame or array
        has a row for each true label and a column for each decided label.
    abstain : float, optional
        The cost of giving no answer. With the default costs, 0.1 abstains where the best probability is below 0.9. By
        default every row gets an answer.

    Returns
    -------
    Dataset
        Over `sample`: `decision` (None where it abstains), `abstained` and `expected_cost`.

    Examples
    --------
    Deciding "well" has an expected cost of 0.2 × 10 = 2, and deciding "ill" of 0.8 × 1.

    >>> result = xr.Dataset({"probability": (("sample", "label"), [[0.2, 0.8]])}, {"label": ["ill", "well"]})
    >>> decided = decide(result, cost={("ill", "well"): 10})
    >>> decided["decision"].item(), decided["expected_cost"].item()
    ('ill', 0.8)
    >>> decide(result, cost={("ill", "well"): 10}, abstain=0.5)["abstained"].item()
    True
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
