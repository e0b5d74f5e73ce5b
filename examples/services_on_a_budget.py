"""Plan which of four emotion services to ask, on the stored answers that FrugalML published for RAF-DB.

Usage: python examples/services_on_a_budget.py rafdb.csv.gz [curve.png]

The table has the columns `label`, `part` ("fit" or "test"), and `NAME.answer` and `NAME.confidence` for each service.
"""

import argparse

import pandas as pd

import consilience as cs
from consilience.experiments import plots

# For 10,000 calls, as in Chen, Zaharia and Zou (2020).
PRICES = {"google": 15, "facepp": 5, "microsoft": 10, "github_cnn": 0.001}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("table")
parser.add_argument("picture", nargs="?", default="curve.png")
arguments = parser.parse_args()

rows = pd.read_csv(arguments.table)
X, y, is_test = rows.drop(columns=["label", "part"]), rows["label"], rows["part"] == "test"
fusion = cs.BayesFusion().fit(X[~is_test], y[~is_test])

for name, price in PRICES.items():
    print(f"{name} alone: {fusion.score(X[is_test].filter(like=f'{name}.'), y[is_test]):.1%} right for {price:g}")
for budget in (3, 5, 10):
    plan = fusion.plan(PRICES, budget=budget)
    result = plan.run(X[is_test])
    right = (result["decision"].to_numpy() == y[is_test]).mean()
    print(f"budget {budget}: {right:.1%} right for {result['spent'].mean().item():.2f}")
plots.spending(plan.curve()).savefig(arguments.picture)
