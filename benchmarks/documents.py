"""Identity documents from scans and from phone photographs, and the barcode detector's hits and false alarms."""

import cv2
import numpy as np
import pandas as pd
from pictures import CODES, overlap, with_code
from reporting import percent, table, timed
from sklearn.base import clone
from sklearn.model_selection import StratifiedGroupKFold
from tabular import of_sources

import consilience as cs
from consilience import presets
from consilience.detectors import DocumentReader, ImageError, ScharrBarcodes
from consilience.detectors.images import read_image, with_long_side

REPEATS = 5
CONFIDENT = 0.9
GROUNDS = [(255, 255, 255), (0, 0, 0), (128, 128, 128), (150, 105, 60)]
# The sides that carry a code. This list is model-labelled, from contact sheets and from what zxing-cpp decodes.
CODED = {
    *(f"id_card_{number:03}_back" for number in (2, 3, 4, 7, 12, 21, 24, 26, 36, 39)),
    *(f"passport_{number:03}_front" for number in (15, 16, 28)),
    *("driving_licence_001_back", "other_001_front", "other_035_front"),
}


def with_margin(image, rng):
    widths = (rng.uniform(0.06, 0.3, 4) * np.repeat(image.shape[:2], 2)).astype(int).tolist()
    framed = cv2.copyMakeBorder(image, *widths, cv2.BORDER_CONSTANT, value=GROUNDS[rng.integers(len(GROUNDS))])
    return cv2.imdecode(cv2.imencode(".jpg", framed, [cv2.IMWRITE_JPEG_QUALITY, 90])[1], cv2.IMREAD_COLOR)


def accuracy(reader, documents, scans, manifest):
    rng = np.random.default_rng(0)
    changes = {
        "With a margin": lambda image: with_margin(image, rng),
        "Rotated": lambda image: np.rot90(image, rng.integers(1, 4)),
    }
    read = {"Original": scans} | {
        name: reader.transform([list(map(change, sides)) for sides in documents]) for name, change in changes.items()
    }
    default, published = presets.documents().fusion, presets.documents(published=True).fusion
    models = {
        ("All", "`BayesFusion`"): default,
        ("All", "`BeliefFusion`"): cs.BeliefFusion(default.sources),
        ("All", "Naive Bayes"): cs.BayesFusion.naive(default.sources),
        ("Six ratios", "`BayesFusion`"): cs.BayesFusion({name: default.sources[name] for name in published.sources}),
        ("Six ratios", "The published model"): published,
    }
    y, groups, rows = manifest["label"].to_numpy(), manifest["group"].to_numpy(), {}
    for label, model in models.items():
        own = {name: of_sources(X, model.sources) for name, X in read.items()}
        right = np.zeros((len(own), REPEATS, len(y)))
        for seed in range(REPEATS):
            for train, test in StratifiedGroupKFold(5, shuffle=True, random_state=seed).split(y, y, groups):
                fusion = clone(model).fit(own["Original"].iloc[train], y[train], groups=groups[train])
                right[:, seed, test] = [fusion.predict(X.iloc[test]) == y[test] for X in own.values()]
        rows[label] = {name: percent(values) for name, values in zip(own, right, strict=True)}
    return table(rows, "Sources", "Top-1 %")


def barcodes(sides):
    detector, rng = ScharrBarcodes(), np.random.default_rng(0)
    fired = {name for name, image in sides.items() if len(detector.detect(image))}
    plain = [image for name, image in sides.items() if name not in CODED]
    counts = {"Found": f"{len(fired & CODED)} of {len(CODED)}", "False alarms": f"{len(fired - CODED)} of {len(plain)}"}
    rows = {}
    for kind in CODES:
        rows[kind] = {}
        for label, angle, blur in [
            ("0°", 0, 0),
            ("Blurred", 0, 1.5),
            ("10°", 10, 0),
            ("45°", 45, 0),
            ("90°", 90, 0),
        ]:
            overlaps = []
            for at in rng.choice(len(plain), 20):
                page, truth = with_code(with_long_side(plain[at], 1000), kind, angle)
                found = detector.detect(cv2.GaussianBlur(page, (0, 0), blur) if blur else page).mask(page.shape)
                overlaps.append((found & truth).sum() / (found | truth).sum())
            rows[kind][label] = f"{np.mean(overlaps):.2f}"
    yield "real barcodes", table({"Sides": counts}, "")
    yield "drawn barcodes", table(rows, "IoU")


def photographs(folder, reader, fusion):
    frames = pd.read_csv(folder / "manifest.csv")
    files, overlaps = [folder / name for name in frames["front"]], []
    for file, truth in zip(files, frames.filter(regex=r"^[xy]\d").to_numpy().reshape(-1, 4, 2), strict=True):
        try:
            overlaps.append(overlap(reader.detect(file).corners, truth))
        except ImageError:
            overlaps.append(0)
    (X, problems), seconds = timed(reader.read, files)
    found, confident = problems == "", fusion.predict_proba(X).max(axis=1) > CONFIDENT
    right = fusion.predict(X) == frames["label"]
    marks = {"IoU of 0.8 or more": np.array(overlaps) >= 0.8, "No page": ~found, "Accuracy": right & found}
    marks["Wrong with confidence over 0.9"] = found & confident & ~right
    cells = {name: percent(own) for name, own in marks.items()} | {"Seconds": f"{seconds / len(files):.2f}"}
    return table({"Frames": cells}, "%")


def tables(data):
    cv2.setNumThreads(1)
    folder, reader = data / "documents", DocumentReader(models=data / "models", n_jobs=1)
    manifest = pd.read_csv(folder / "manifest.csv")
    files = [[folder / name for name in row if pd.notna(name)] for row in manifest[["front", "back"]].to_numpy()]
    sides = {path.stem: read_image(path) for row in files for path in row}
    documents = [[sides[path.stem] for path in row] for row in files]
    scans = reader.transform(documents)
    fronts = [row[0] for row in files[::5]]
    seconds = timed(reader.transform, fronts)[1] / len(fronts)
    yield "document time", table({"One side, on one core": {"Seconds": f"{seconds:.2f}"}}, "")
    yield "documents", accuracy(reader, documents, scans, manifest)
    fusion = presets.documents().fusion.fit(scans, manifest["label"], groups=manifest["group"])
    yield "document photographs", photographs(data / "document_photos", reader, fusion)
    yield from barcodes(sides)
