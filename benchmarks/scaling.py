"""Time and working memory as a batch grows."""

from functools import partial

import numpy as np
from reporting import seconds, table, working_megabytes
from speed import categorical_rows

import consilience as cs


def tables(data):
    rng = np.random.default_rng(0)
    fusion = cs.BayesFusion().fit(*categorical_rows(4, 6, 20_000, rng))
    X, _ = categorical_rows(4, 6, 10_000_000, rng)

    def cost(method, rows):
        call = partial(getattr(fusion, method), X[:rows])
        return f"{seconds(call, repeats=3) / rows * 1e9:.0f} ns, {working_megabytes(call):.0f} MB"

    rows = {f"`{m}`": {f"{n:,} rows": cost(m, n) for n in (10**6, 10**7)} for m in ("predict_proba", "infer")}
    yield "scaling", table(rows, "Workload A")
