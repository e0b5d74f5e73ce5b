"""The study of Buonanno et al. (2021), on public data: six measurements, of which three are often missing together.

    python examples/buonanno_study.py [FOLDER]

Their documents are private. This uses the Wisconsin breast cancer data that scikit-learn ships (made by William
Wolberg, Nick Street and Olvi Mangasarian), and hides three measurements in 72% of the rows, as their back pages were.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

from consilience import experiments
from consilience.experiments import plots

front = ["mean concavity", "mean area", "mean texture"]
back = ["worst concave points", "worst area", "radius error"]
data, y = load_breast_cancer(return_X_y=True, as_frame=True)
X = data[front + back].copy()
X.loc[np.random.default_rng(0).random(len(X)) < 0.72, back] = np.nan

for test_on in ("complete", "incomplete", "all"):
    pooled = experiments.buonanno(X, y, test_on=test_on)
    scores = pooled["score"].sel(metric=["accuracy", "f1_of_means"]).to_pandas().assign(tested=pooled["tested"])
    print(f"Tested on {test_on} records:", scores.round(3), "", sep="\n")
print(pooled[["precision", "recall", "f1"]].to_dataframe().round(3))

swept = experiments.sweep(data[front + back], y, published=True)
accuracy = swept.sel(metric="accuracy", nu=1e-7, normalised=False, drop=True)
print(
    "\nAccuracy as k sources fail; `told` gives the wrong ones the exponent 1e-7:",
    accuracy.to_pandas().round(3),
    sep="\n",
)

for folder in map(Path, sys.argv[1:]):
    folder.mkdir(parents=True, exist_ok=True)
    plots.confusion(pooled["confusion"].sel(training="all")).savefig(folder / "confusion.png")
    for metric in ("accuracy", "jensen_shannon", "entropy", "uncertain"):
        plots.sweep(swept, metric).savefig(folder / f"{metric}.png")
