"""Tree species from images of their leaves."""

import warnings

import cv2
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from reporting import seconds, table
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold

import consilience as cs
from consilience import presets
from consilience.detectors import LeafReader
from consilience.detectors.images import read_image, resized


def changed(image, angle, scale):
    """Turn on a larger ground, and then scale. A silhouette stays black and white."""
    ground = np.median(image[[0, 0, -1, -1], [0, -1, 0, -1]], axis=0).tolist()
    size, side = np.array(image.shape[1::-1]), int(np.hypot(*image.shape[:2]))
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), angle, 1)
    matrix[:, 2] += (side - size) / 2
    result = resized(cv2.warpAffine(image, matrix, (side, side), borderValue=ground) if angle else image, scale)
    return result[..., 0] > 127 if np.isin(image[::4, ::4], (0, 255)).all() else result


def ranks(model, read, y, train, test):
    """Return whether the species is first and among the first ten as given, and first after each change."""
    warnings.filterwarnings("ignore", "Nothing can be learned")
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
    rows, times = {}, {}
    for name in ("swedish_leaf", "leaves100_images"):
        manifest, rng = pd.read_csv(data / name / "manifest.csv"), np.random.default_rng(0)
        files, y = [data / name / file for file in manifest["file"]], manifest["label"].to_numpy(str)
        time = seconds(lambda files=files: LeafReader(n_jobs=1).transform(files[::10]), 1) / len(files[::10])
        times[f"`{name}`"] = {"Seconds a leaf, on one core": f"{time:.3f}"}
        read = [LeafReader().transform(files)]
        for most, scale in [(360, 1), (0, 0.5)]:
            read.append(LeafReader().transform([changed(read_image(f), rng.uniform(0, most), scale) for f in files]))
        splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(y, y))
        for label, model in models.items():
            shares = np.hstack(Parallel(-1)(delayed(ranks)(model, read, y, *split) for split in splits)).mean(axis=1)
            columns = ["Top-1", "Top-10", "Top-1, turned", "Top-1, halved"]
            rows[f"`{name}`", label] = {c: f"{100 * share:.1f}" for c, share in zip(columns, shares, strict=True)}
    return {"leaves": table(rows, "%", ""), "leaf time": table(times, "")}
