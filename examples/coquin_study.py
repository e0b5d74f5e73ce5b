"""The study of Coquin et al. (2020), on public data: three random forests name the species of a leaf.

    python examples/coquin_study.py DATA [FOLDER]

Their photographs are private. DATA holds the leaves of 100 species, as leaves.py describes them.
"""

import sys
from pathlib import Path

import pandas as pd
from leaves import read_leaves
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

from consilience import experiments
from consilience.experiments import plots

if len(sys.argv) < 2:
    sys.exit(__doc__)
X, y = read_leaves(Path(sys.argv[1]))
X = X.dropna()
# As in the paper, half of the leaves train the forests, and the other half are cross-validated.
X_train, X_test, y_train, y_test = train_test_split(X, y[X.index], test_size=0.5, stratify=y[X.index], random_state=0)
scores = {}
for view in ("shape", "margin", "texture"):
    forest = RandomForestClassifier(random_state=0).fit(X_train.filter(like=view), y_train)
    scores[view] = pd.DataFrame(forest.predict_proba(X_test.filter(like=view)), X_test.index, forest.classes_)

curves = experiments.coquin(scores, y_test)
print("Top-1 and top-10 accuracy:", curves[["mean", "std"]].sel(n=[1, 10]).to_dataframe().unstack().round(3), sep="\n")
figures = {"top_n": plots.top_n(curves)}
for name, compare in {"rules": experiments.compare_rules, "approximations": experiments.compare_approximations}.items():
    result = compare(scores, y_test)
    accuracy = result["score"].sel(metric="accuracy", condition="sound").mean(["repeat", "fold"]).to_series()
    seconds = result["seconds"].sum("fold", skipna=False).mean("repeat").to_series()
    print("", pd.DataFrame({"accuracy": accuracy, "seconds": seconds}).round(3), sep="\n")
    figures[name] = plots.accuracy_and_time(result)

for folder in map(Path, sys.argv[2:]):
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png")
