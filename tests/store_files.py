"""Add a file of each kind in the current format version to tests/stored, with the answers that it must go on giving.

Run it once for each version, when that version is released. It never replaces a file.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from networks import declare
from pgmpy.base import DAG
from recordings import recorded
from samples import forest, four_kinds, judges, long_form, machines, only
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

import consilience as cs
from consilience.cli import app
from consilience.models.storage.file import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"
ROWS = 8


def models():
    """Yield each kind's name, the model, and a table and labels to try it on."""
    rng = np.random.default_rng(0)
    X, y = forest(150, missing=0.1)
    X = cs.table(X)
    bayes = cs.BayesFusion().fit(X, y)
    yield "bayes", bayes, X, y
    yield "plan", bayes.plan({"camera": 2, "ranger": 1}, budget=1.5), X, None
    yield "belief", cs.BeliefFusion().fit(X, y), X, y
    yield "estimator", cs.BayesFusion(four_kinds() | {"margin": cs.Features(LogisticRegression())}).fit(X, y), X, y
    yield "embedding", cs.BayesFusion(four_kinds() | {"margin": cs.Embedding()}).fit(X, y), X, y
    network = DAG([("label", "ranger"), ("label", "height"), ("soil", "ranger"), ("soil", "height")], latents={"soil"})
    hierarchy = {"tall": ["oak", "elm"], "short": ["ash"]}
    yield "declared", cs.BayesFusion(structure=network).fit(X, y, classes=hierarchy), X, y
    with TemporaryDirectory() as folder:
        X.assign(species=y).to_csv(table := f"{folder}/trees.csv", index=False)
        CliRunner().invoke(app, ["fit", table, "--target", "species", "-o", f"{folder}/model.nc"])
        yield "command", cs.load(f"{folder}/model.nc"), X, y

    y = rng.integers(3, size=300)
    X = pd.DataFrame({name: rng.normal(4.0 * y) for name in "abcd"})
    later = X.assign(a=rng.normal(4.0 * y - 3), b=rng.normal(2.0 * y))
    yield "adapted", cs.BayesFusion().fit(X, y).adapt(later), later, y
    yield "number", cs.NumberFusion().fit(X, 4.0 * y + rng.normal(0, 0.1, 300)), X, None
    leak, weather = rng.integers(2, size=200), rng.normal(0, 10, 200)
    X = pd.DataFrame({"inlet": weather, "outlet": weather + leak}) + rng.normal(0, 0.1, (200, 2))
    yield "covariance", cs.BayesFusion().fit(X, leak), X, leak
    X, y = machines(600)
    yield "joint", cs.BayesFusion().fit(X, y), X, y

    X, y = judges(300, 5, 0.4, lenient=0.4)
    yield "pool", cs.BayesFusion().fit(X, only(y, slice(40))), X, y.astype(float)
    yield "crowd", cs.BayesFusion().fit(long_form(X)), long_form(X[:2]), None
    X, y, sequences = recorded(300, seed=0, length=100)
    yield "time", cs.BayesFusion().fit(X, y, sequences=sequences), X, y


def main():
    if any(STORED.glob(f"*-{FORMAT_VERSION}.*")):
        sys.exit(f"Format version {FORMAT_VERSION} is already stored.")
    files, results, answers = {}, {}, {"models": {}}
    for name, model, X, y in models():
        rows = json.loads(X[:ROWS].to_json(orient="split", index=False))
        call = "run" if name == "plan" else "infer"
        options = {"sequences": 0} if name == "time" else {}
        files[name], results[name] = model, getattr(model, call)(pd.DataFrame(**rows), **options)
        variables = {"probability", "support", "fault", "conflict", "estimate", "lower", "upper"} & set(results[name])
        labels = None if y is None else list(map(str, y[:ROWS]))
        expected = {variable: results[name][variable].values.tolist() for variable in sorted(variables)}
        answers["models"][name] = {"X": rows, "y": labels, "call": call, "options": options} | expected

    stream, following = files["time"].stream(), files["time"].stream()
    for one in (stream, following):
        one.update({"pulse": 0.2, "sway": 0.1})
    record = {"pulse": 1.1, "sway": 0.7}
    answers["stream"] = {"record": record, "probability": following.update(record)["probability"].values.tolist()}
    tables = {"rain": ([], [0.2, 0.8]), "road": (["rain"], [[0.9, 0.1], [0.3, 0.7]])}
    files |= {
        "stream": stream,
        "graph": cs.compile(declare(tables, {"road": ["wet", "dry"]})),
        "result": results["bayes"],
    }
    for name, stored in files.items():
        cs.save(stored, STORED / f"{name}-{FORMAT_VERSION}.nc")
    (STORED / f"answers-{FORMAT_VERSION}.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
