"""The time of every public call and command, on a small and a large real table, relative to `infer` or `fit`.

The last table makes each job ten times as large. The calls that need Pyro or pictures have benchmarks of their own.
"""

import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from peers import drawn
from reporting import in_turns, rounded, table, timed, with_kernels, working_megabytes
from speed import categorical_rows
from streaming import cost
from threadpoolctl import threadpool_limits

import consilience as cs

#: For each size, the table and the number of rows to predict.
SIZES = {"`youtube_rules`, one row": ("league/youtube_rules", 1), "`rafdb`, 20,000 rows": ("league/rafdb", 20_000)}
COMMANDS = [
    "fit train.csv --target label -o model.nc",
    "predict model.nc new.csv -o out.csv",
    "fuse train.csv --target label -o out.csv",
    "show model.nc",
    "export model.nc -o model.onnx",
    "evaluate train.csv --target label -o report",
    "demo",
]


def beside(seconds, reference, name):
    return (
        f"{seconds * 1e3:.3g} ms, {seconds / reference:.2g}× `{name}`"
        if seconds < 1
        else (f"{seconds:.1f} s, {seconds / reference:.2g}× `{name}`")
    )


def answering_calls(fusion, rows, folder):
    """Return the calls that predict, which are compared with `infer`."""
    result, plan = fusion.infer(rows), fusion.plan(dict.fromkeys(fusion.sources_, 1.0), budget=2)
    methods = ["predict_proba", "infer", "predict", "top", "predict_set", "source_probabilities", "impute", "evidence"]
    calls = {name: partial(getattr(fusion, name), rows) for name in methods}
    return calls | {
        "score": partial(fusion.score, rows, fusion.predict(rows)),
        "suspect": partial(fusion.suspect, result),
        "decide": partial(cs.decide, result),
        "context": partial(fusion.context, fusion.classes_[0]),
        "table": partial(cs.table, rows),
        "Plan.run": partial(plan.run, rows),
        "Plan.next": partial(plan.next, rows),
        "save(result)": partial(cs.save, result, folder / "result.nc"),
    }


def learning_calls(fusion, X, y, new, folder):
    """Return the calls that learn or describe, which are compared with `fit`."""
    copy, fresh = deepcopy(fusion), deepcopy(fusion)
    return {
        "partial_fit, one row": partial(copy.partial_fit, X[:1], y[:1]),
        "adapt": partial(fusion.adapt, new),
        "to_label": partial(fusion.to_label, new, 20),
        "summary": fusion.summary,
        "summary(X)": partial(fusion.summary, new),
        "prevalence": partial(fusion.prevalence, X, y),
        "predict_set, first call": partial(fresh.predict_set, new[:1]),
        "plan": partial(fusion.plan, dict.fromkeys(fusion.sources_, 1.0), budget=2),
        "cross_check, one row": partial(cs.cross_check, fusion, new[:1]),
        "to_pgmpy": fusion.to_pgmpy,
        "save": partial(cs.save, fusion, folder / "model.nc"),
        "load": partial(cs.load, folder / "model.nc"),
        "export": partial(cs.export, fusion, folder / "model.onnx"),
    }


def other_models(X, y, rows):
    """Return the other models' fitting times, and their calls that predict."""
    belief, belief_fit = timed(partial(cs.BeliefFusion().fit, X, y))
    temporal, temporal_fit = timed(partial(cs.BayesFusion().fit, X, y, sequences=np.arange(len(y)) // 200))
    rng = np.random.default_rng(0)
    truth = rng.normal(size=len(y) + len(rows))
    readings = cs.table({name: rng.normal(truth) for name in "abcd"})
    number, number_fit = timed(partial(cs.NumberFusion().fit, readings[: len(y)], truth[: len(y)]))
    votes = rows.filter(like="answer") if len(rows) > 1 else {"a": ["x"], "b": ["y"]}
    fits = {"BeliefFusion.fit": belief_fit, "fit over time": temporal_fit, "NumberFusion.fit": number_fit}
    calls = {
        "BeliefFusion.infer": partial(belief.infer, rows),
        "NumberFusion.infer": partial(number.infer, readings[len(y) :]),
        "fuse": partial(cs.fuse, {name.partition(".")[0]: votes[name] for name in votes}),
    }
    stream = temporal.stream()
    name, call = ("Stream.update", stream.update) if len(rows) == 1 else ("Stream.infer", stream.infer)
    return fits, calls | {name: partial(call, rows) if len(rows) == 1 else partial(call, rows, sequences=0)}


def of_one_size(data, name, count, folder):
    X, y, new = drawn(data, name)
    rows, new = new[:count], new[:5000]
    with with_kernels(False):
        fusion, fit = timed(partial(cs.BayesFusion().fit, X, y))
        fits, others = other_models(X, y, rows)
        learning = {label: timed(call)[1] for label, call in learning_calls(fusion, X, y, new, folder).items()} | fits
        calls = answering_calls(fusion, rows, folder) | others
    with with_kernels(count > 1):
        times = dict(zip(calls, in_turns(list(calls.values()), 5 if count == 1 else 1), strict=True))
    cells = {label: beside(seconds, times["infer"], "infer") for label, seconds in times.items()}
    return cells | {label: beside(seconds, fit, "fit") for label, seconds in ({"fit": fit} | learning).items()}


def commands(data, folder):
    X, y, new = drawn(data, "league/youtube_rules")
    X.assign(label=y).to_csv(folder / "train.csv", index=False)
    new[:1000].to_csv(folder / "new.csv", index=False)
    imports = cost([sys.executable, "-c", "import pandas, sklearn.linear_model, xarray"], folder)[0]
    program = Path(sys.executable).with_name("consilience")
    times = {line.split()[0]: cost([program, *line.split()], folder)[0] for line in COMMANDS}
    return {f"`{name}`": {"Relative to the imports": f"{seconds / imports:.1f}×"} for name, seconds in times.items()}


def growth():
    """Simulated votes: 4 classes, 6 sources, 1,000 rows to fit and 20,000 to predict, and ten times each."""

    def costs(classes, sources, scale):
        rng = np.random.default_rng(0)
        training, (X, _) = (categorical_rows(classes, sources, rows * scale, rng) for rows in (1000, 20_000))
        with with_kernels(False):
            fusion, fit = timed(partial(cs.BayesFusion().fit, *training))
        found = {"fit": (fit, np.nan)}
        with with_kernels():
            for name in ("predict_proba", "infer", "impute"):
                call = partial(getattr(fusion, name), X)
                found[name] = in_turns([call], 2)[0], working_megabytes(call)
        return found

    base, cells = costs(4, 6, 1), {}
    for label, larger in {"Rows": costs(4, 6, 10), "Sources": costs(4, 60, 1), "Classes": costs(40, 6, 1)}.items():
        cells[label] = {
            f"`{name}`": f"{rounded(seconds / base[name][0])}×" + f", {megabytes:.0f} MB" * (name != "fit")
            for name, (seconds, megabytes) in larger.items()
        }
    return cells


def tables(data):
    cells = {}
    with TemporaryDirectory() as folder, threadpool_limits(1):
        # Trigger the lazy imports, so that no timing includes them.
        warm = cs.BayesFusion.naive().fit({"a": [0, 1] * 10}, [0, 1] * 10)
        cs.export(warm, Path(folder, "model.onnx"))
        cs.save(warm, Path(folder, "model.nc"))
        warm.to_pgmpy()
        for size, (name, count) in SIZES.items():
            for label, cell in of_one_size(data, name, count, Path(folder)).items():
                cells.setdefault(f"`{label}`", {})[size] = cell
        yield "calls", table(cells, "Call")
        yield "small commands", table(commands(data, Path(folder)), "Command")
        yield "growth", table(growth(), "Ten times the")
