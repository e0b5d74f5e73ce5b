"""Tree species from images of their leaves."""

import cv2
import numpy as np
import pandas as pd
from reporting import percent, table, timed
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold

import consilience as cs
from consilience import presets
from consilience.detectors import LeafReader
from consilience.detectors.images import read_image, resized


def changed(image, angle, scale):
    """Rotate the image on a larger background, and then scale it. A silhouette stays black and white."""
    ground = np.median(image[[0, 0, -1, -1], [0, -1, 0, -1]], axis=0).tolist()
    size, side = np.array(image.shape[1::-1]), int(np.hypot(*image.shape[:2]))
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), angle, 1)
    matrix[:, 2] += (side - size) / 2
    result = resized(cv2.warpAffine(image, matrix, (side, side), borderValue=ground) if angle else image, scale)
    return result[..., 0] > 127 if np.isin(image[::4, ::4], (0, 255)).all() else result


def ranks(model, read, y, train, test):
    """Return the top-1 and top-10 hits on the original images, and the top-1 hits after each change."""
    fusion = clone(model).fit(read[0].iloc[train], y[train])
    hits = [fusion.top(X.iloc[test], 10)["label"].to_numpy() == y[test, None] for X in read]
    return np.array([hits[0][:, 0], hits[0].any(axis=1), *(own[:, 0] for own in hits[1:])])


def tables(data):
    cv2.setNumThreads(1)
    models = {
        "`BayesFusion`": presets.leaves().fusion,
        "`BeliefFusion`": cs.BeliefFusion(),
        "The published preset": presets.leaves(published=True).fusion,
    }
    reader, rows, times = LeafReader(n_jobs=1), {}, {}
    for name in ("swedish_leaf", "leaves100_images"):
        manifest, rng = pd.read_csv(data / name / "manifest.csv"), np.random.default_rng(0)
        files, y = [data / name / file for file in manifest["file"]], manifest["label"].to_numpy(str)
        X, seconds = timed(reader.transform, files)
        times[f"`{name}`"] = {"Seconds per leaf, on one core": f"{seconds / len(files):.3f}"}
        read = [X]
        for most, scale in [(360, 1), (0, 0.5)]:
            read.append(reader.transform([changed(read_image(f), rng.uniform(0, most), scale) for f in files]))
        splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(y, y))
        for label, model in models.items():
            hits = np.hstack([ranks(model, read, y, *split) for split in splits])
            columns = ["Top-1", "Top-10", "Top-1, rotated", "Top-1, half size"]
            rows[f"`{name}`", label] = dict(zip(columns, map(percent, hits), strict=True))
    yield "leaves", table(rows, "%", "")
    yield "leaf time", table(times, "")
