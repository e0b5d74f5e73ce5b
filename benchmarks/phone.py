"""The exported model from photographs to species, in ONNX Runtime and in the web app. `photographs` runs this."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from browser import WEB, build, chromium, phone, photograph, served
from reporting import percent
from sklearn.base import clone

import consilience as cs
from consilience.detectors.embeddings import _middle
from consilience.detectors.images import read_image

IN_THE_BROWSER = 50


def run(path, outputs, name, rows):
    """Give one input its `rows`, one at a time, with all other inputs missing."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    nothing = {own.name: np.full((1, *own.shape[1:]), np.nan, np.float32) for own in session.get_inputs()}
    found = [session.run(outputs, nothing | {name: np.float32([row])}) for row in rows]
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def browser_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True) if "chrom" in child.name())


def in_the_app(path, organ, files):
    """Return the app's first species for each file when offline, and the browser's CPU time per file."""
    if not (WEB / "node_modules").is_dir():
        subprocess.run(["npm", "run", "--silent", "prebuild"], cwd=WEB, check=True)
    with chromium() as browser, phone(browser) as page:
        with served(build(path.with_suffix(""), path)) as address:
            page.goto(address)
            page.get_by_text("Ready to work offline").wait_for()
        page.reload()
        page.get_by_text("No picture yet").wait_for()
        photograph(page, organ, files[0])
        start, named = browser_seconds(), []
        for file in files:
            photograph(page, organ, file)
            named.append(page.locator("#classes span").first.inner_text())
        return np.array(named), (browser_seconds() - start) / len(files)


def measure(model, organ, files, X, y, folds, documents):
    """Export the `model` of each fold, and return the cells of one row. `X` holds what the reader made of `files`."""
    alone, folder = X.filter(regex="embedding|_reader"), tempfile.TemporaryDirectory()
    marks = {name: [] for name in ("Accuracy in Python", "Accuracy", "Top-10", "Rejected", "Documents rejected")}
    for fold in range(5):
        test, path = folds == fold, Path(folder.name, f"{organ}{fold}.onnx")
        fusion = clone(model).fit(X[~test], y[~test])
        cs.export(fusion, path)
        if fold == 0:
            # Every fold's file has the same network, so each picture is embedded only once.
            pictures = (_middle(read_image(file), 224) for file in [*files, *documents])
            (vectors,) = run(path, [f"{organ}_vector"], organ, pictures)
            shown = np.flatnonzero(test)[:IN_THE_BROWSER]
            named, seconds = in_the_app(path, organ, [files[row] for row in shown])
            same = named == fusion.predict(alone.iloc[shown])
        given = np.vstack([vectors[: len(files)][test], vectors[len(files) :]])
        probability, recognised = run(path, ["probability", "recognised"], f"{organ}_embedding", given)
        top = fusion.classes_[np.argsort(-probability[: test.sum()], axis=1)[:, :10]] == y[test, None]
        rejected = np.split(recognised == 0, [test.sum()])
        found = fusion.predict(alone[test]) == y[test], top[:, 0], top.any(axis=1), *rejected
        for own, more in zip(marks.values(), found, strict=True):
            own.extend(more)
    sizes = {
        "MB": f"{path.stat().st_size / 1e6:.1f}",
        "App agrees with Python": percent(same),
        "Seconds": f"{seconds:.2f}",
    }
    folder.cleanup()
    return {name: percent(own) for name, own in marks.items()} | sizes
