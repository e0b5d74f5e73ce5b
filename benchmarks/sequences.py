"""Fusion over time: accuracy on real recordings with and without failures, approximation error, and speed."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from recordings import health_errors
from reporting import one_core_seconds, table, with_kernels
from scipy.special import softmax
from tabular import read_recordings

import consilience as cs

TABLES = ["hapt", "daily_sports", "office", "sleep_dodh"]
RUN_ROWS, SEEDS = 100, 3
WAYS = {"Filter": {"look_ahead": False}, "Smoother": {"look_ahead": True}}
WRITE = """
import numpy as np, pandas as pd, consilience as cs
rng = np.random.default_rng(0)
y = np.repeat(rng.integers(3, size=200_000), 20)
X = pd.DataFrame({name: rng.normal(y).round(3) for name in "abc"}).assign(when=range(len(y)))
X["day"] = X["when"] // 86400
fusion = cs.BayesFusion().fit(X.iloc[:5000, :3], y[:5000], times=X["when"][:5000])
fusion.table_ = {"sequence": "day", "time": "when"}
cs.save(fusion, "model.nc")
for millions in (1, 4):
    X[: millions * 10**6].to_csv(f"{millions}.csv", index=False)
"""
# The process reads its own peak, because the peak that `wait4` reports includes the parent's memory.
MEASURE = r"""
import re, time
from consilience.cli import app
app(standalone_mode=False)
peak = int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
print(f"{time.process_time():.0f} s, {peak / 1e3:.0f} MB")
"""


def textbook(fusion):
    """Return a plain hidden Markov model with the same messages: independent rows, and no source failures."""
    chain = fusion.model_.chain
    chain = replace(chain, novelty=1.0, reliance=1.0, blind_reliance=1.0, ignored_below=-2.0, trusted_above=-1.0)
    return cs.BayesFusion()._adopt(replace(fusion.model_, chain=chain), fusion.training_)


def corrupted(X, sources, how, seed):
    """Make half of the sources fail in each block of rows. Return the table, and the (rows, sources) failures."""
    rng, rows = np.random.default_rng(seed), np.arange(len(X))
    starts = rows // RUN_ROWS * RUN_ROWS
    shape = len(X) // RUN_ROWS + 1, len(sources)
    failed = (rng.random(shape).argsort(axis=1) < len(sources) // 2)[rows // RUN_ROWS]
    elsewhere = (rows[:, None] + rng.integers(len(X), size=shape)[rows // RUN_ROWS]) % len(X)
    parts = []
    for at, source in enumerate(sources):
        own = X[[column for column in X if column.partition(".")[0] == source]]
        if how == "missing":
            parts.append(own.mask(np.broadcast_to(failed[:, [at]], own.shape)))
        else:
            donors = np.where(failed[:, at], starts if how == "frozen" else elsewhere[:, at], rows)
            parts.append(own.iloc[donors].reset_index(drop=True))
    return pd.concat(parts, axis=1), failed


def scores(fusion, probability, y):
    truth = pd.Index(fusion.classes_).get_indexer(y)
    loss = -np.log(np.maximum(probability[np.arange(len(y)), truth], 1e-12)).mean()
    return np.array([100 * (probability.argmax(axis=1) == truth).mean(), loss])


def cell(values):
    return "{:.1f} ({:.3f})".format(*values)


def clean_rows(fusion, X, y, recordings):
    plain, cells = textbook(fusion), {"Row by row": cell(scores(fusion, fusion.predict_proba(X), y))}
    for name, model in (("Plain HMM ", plain), ("", fusion)):
        for way, options in WAYS.items():
            probability = model.predict_proba(X, sequences=recordings, **options)
            cells[f"{name}{way.lower()}" if name else way] = cell(scores(fusion, probability, y))
    return cells | {
        "Most probable path": f"{100 * (fusion.infer(X, sequences=recordings)['path'] == y.to_numpy()).mean():.1f}"
    }


def failing_rows(fusion, X, y, recordings, how):
    models = {"Row by row": fusion.predict_proba}
    models["Plain HMM smoother"] = partial(textbook(fusion).predict_proba, sequences=recordings)
    models |= {way: partial(fusion.predict_proba, sequences=recordings, **options) for way, options in WAYS.items()}
    copies = [corrupted(X, list(fusion.sources_), how, seed)[0] for seed in range(SEEDS)]
    return {
        name: cell(np.mean([scores(fusion, call(copy), y) for copy in copies], axis=0)) for name, call in models.items()
    }


def alarms(fusion, X, recordings):
    """Measure how soon the filter's `fault` exceeds 0.5 after a source fails, and its rate of false alarms."""
    cells = {}
    for how in ("replayed", "frozen"):
        waits = []
        for seed in range(SEEDS):
            copy, failed = corrupted(X, list(fusion.sources_), how, seed)
            raised = fusion.infer(copy, sequences=recordings, look_ahead=False)["fault"].to_numpy() > 0.5
            for row, source in np.argwhere(failed[1:] & ~failed[:-1] & ~raised[:-1]):
                after = raised[row + 1 : row + 1 + RUN_ROWS, source]
                waits.append(after.argmax() if after.any() else np.nan)
        caught = 100 * np.isfinite(waits).mean()
        cells[f"Detected, {how}"] = f"{caught:.0f}%" + (f", after {np.nanmedian(waits):.0f} rows" if caught else "")
    for way, options in WAYS.items():
        result = fusion.infer(X, sequences=recordings, **options)
        share, count = 100 * (result["fault"] > 0.5).mean().item(), result.sizes["episode"]
        cells[f"False alarms, {way.lower()}"] = f"{share:.1f}% ({count})"
    return cells


def simulated(kind, classes, rows):
    rng = np.random.default_rng(0)
    y = np.repeat(rng.integers(classes, size=rows // 20), 20)
    readings = {
        "votes": lambda: np.where(rng.random(rows) < 0.7, y, rng.integers(classes, size=rows)),
        "measurements": lambda: y + rng.normal(size=rows),
        "scores": lambda: softmax(rng.normal(size=(rows, classes)) + 1.5 * np.eye(classes)[y], axis=1),
    }
    return {f"source{at}": readings[kind]() for at in range(6)}, y


def speed(kind, classes):
    fusion = cs.BayesFusion().fit(*simulated(kind, classes, 4000), sequences=np.arange(4000) // 500)
    X, _ = simulated(kind, classes, 10**6)
    tenth, recordings = {name: values[: 10**5] for name, values in X.items()}, np.arange(10**6) // 10**5
    without = one_core_seconds(lambda: fusion.infer(X), 2)
    cells = {"`infer` without time": f"{without:.2f} s"}
    for way, options in WAYS.items():
        taken = one_core_seconds(partial(fusion.infer, X, sequences=recordings, **options), 2)
        cells[way] = f"{taken / without:.1f}×"
    cells["Ten times the rows"] = f"{taken / one_core_seconds(lambda: fusion.infer(tenth, sequences=0), 2):.1f}×"
    records = [{name: values[at] for name, values in X.items()} for at in range(500)]
    rows = [{name: values[at : at + 1] for name, values in X.items()} for at in range(500)]
    costs = []
    for call, given in ((fusion.stream().update, records), (fusion.predict_proba, rows)):
        costs.append(one_core_seconds(lambda call=call, given=given: list(map(call, given))) / len(given))
    return cells | {"`update`": f"{costs[0] * 1e6:.0f} µs, {costs[0] / costs[1]:.1f}×"}


def filtering_a_file():
    """Measure the time and the peak memory of `consilience predict --no-look-ahead`."""
    cells = {}
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", WRITE], cwd=folder, check=True)
        for millions in (1, 4):
            command = [sys.executable, "-c", MEASURE, "predict", "model.nc", f"{millions}.csv", "--no-look-ahead"]
            said = subprocess.run([*command, "-o", "out.csv"], cwd=folder, check=True, capture_output=True, text=True)
            cells[f"{millions * 10**6:,} rows"] = said.stdout.strip()
    return table({"CSV to CSV": cells}, "`predict --no-look-ahead`")


def real_tables(data):
    clean, failing, raised = {}, {}, {}
    for name in TABLES:
        (training, labels, sequences), (X, y, recordings) = read_recordings(data, name)
        fusion = cs.BayesFusion().fit(training, labels, sequences=sequences)
        learned = {"`novelty_`, `reliance_`": f"{fusion.novelty_:.2f}, {fusion.reliance_:.2f}"}
        clean[f"`{name}`"] = clean_rows(fusion, X, y, recordings) | learned
        for how in ("replayed", "frozen", "missing"):
            failing[f"`{name}`", how] = failing_rows(fusion, X, y, recordings, how)
        raised[f"`{name}`"] = alarms(fusion, X, recordings)
    yield "time", table(clean, "Table")
    yield "time failures", table(failing, "Table", "Half of the sources")
    yield "time alarms", table(raised, "Table")


def tables(data):
    yield from real_tables(data)
    errors = {
        f"{sources} sources": {
            way: f"{error.mean():.4f}, {error.max():.2f}"
            for way, error in zip(WAYS, health_errors(sources, 3000), strict=True)
        }
        for sources in (2, 3, 4, 5)
    }
    yield "time error", table(errors, "Mean and largest error")
    with with_kernels():
        kinds = [("votes", 5), ("measurements", 2), ("scores", 12)]
        speeds = {f"Six {kind}, {classes} classes": speed(kind, classes) for kind, classes in kinds}
    yield "time speed", table(speeds, "A million rows")
    yield "time memory", filtering_a_file()
