"""Drawn leaves, pages and codes, and stand-ins for the detectors that need weights."""

import cv2
import numpy as np
import zxingcpp

from consilience.detectors import Boxes

GREEN, WHITE = (50, 110, 40), (250, 250, 250)
SPECIES = {"smooth": {}, "toothed": {"teeth": 30}, "lobed": {"lobes": 7}}


def leaf(angle=0.0, size=300, *, teeth=0, lobes=0, width=0.3, stalk=0.35, colour=GREEN, ground=WHITE, shadow=False):
    """Return the image, and the places of base and apex. At an angle of 0 the apex is up."""
    along = np.linspace(0, 1, 1500)
    half = (
        width
        * np.sin(np.pi * along**0.7)
        * (1 + 0.1 * (along * teeth % 1))
        * (1 - 0.5 * np.sin(np.pi * lobes * along) ** 2)
    )
    turn = size * np.exp(1j * np.radians(angle - 90))
    blade, stem = np.append(along + 1j * half, (along - 1j * half)[::-1]), np.array([0.05, -stalk])
    blade, stem = ((points - 0.35) * turn + size * (1 + 1j) for points in (blade, stem))

    def pixels(points):
        return np.column_stack([points.real, points.imag]).round().astype(np.int32)

    image = np.full((2 * size, 2 * size, 3), ground, np.uint8)
    if shadow:
        cv2.fillPoly(image, [pixels(blade + size * (0.06 + 0.06j))], [0.72 * level for level in ground])
        image = cv2.GaussianBlur(image, (0, 0), size / 60)
    cv2.fillPoly(image, [pixels(blade)], colour)
    cv2.polylines(image, [pixels(stem)], False, colour, max(1, size // 60))
    if len(set(colour)) > 1:
        veins = np.random.default_rng(0).integers(-15, 15, image.shape[:2])[..., None]
        image = np.where((image == colour).all(axis=2, keepdims=True), image + veins, image).astype(np.uint8)
    return image, blade[0], blade[1499]


def card(*, face=True, zone=2):
    """A blue page with a red portrait, whose top is green, and black lines of text."""
    page = np.full((400, 640, 3), (170, 200, 240), np.uint8)
    if face:
        page[80:240, 40:160], page[80:110, 40:160] = (255, 0, 0), (0, 255, 0)
    for line, length in enumerate([300, 180, 240, 140]):
        page[60 + 40 * line : 74 + 40 * line, 220 : 220 + length] = 0
    for line in range(zone):
        page[300 + 30 * line : 316 + 30 * line, 30:610] = 0
    return page


def desk(page, corners, *, thumb=False):
    """A photograph of wood, keys and litter, with a page at these corners, of which a thumb may hide one."""
    rng = np.random.default_rng(0)
    grain = cv2.resize(rng.normal(1, 0.04, (80, 5)), (720, 960), interpolation=cv2.INTER_CUBIC)
    image = (grain[..., None] * (170, 120, 80)).astype(np.uint8)
    for x, y in np.ndindex(9, 3):
        cv2.rectangle(image, (80 * x + 9 * y, 130 + 70 * y), (80 * x + 9 * y + 68, 190 + 70 * y), (75, 75, 80), -1)
    for colour in rng.integers(90, 230, (8, 3)).tolist():
        cv2.ellipse(image, (rng.uniform((0, 450), (720, 960)), (260, 50), rng.uniform(0, 180)), colour, -1)
    if page is not None:
        frame = Boxes.upright([0, 0, *page.shape[1::-1]], [1]).corners[0].astype(np.float32)
        matrix = cv2.getPerspectiveTransform(frame, np.float32(corners))
        cv2.warpPerspective(page, matrix, (720, 960), image, borderMode=cv2.BORDER_TRANSPARENT)
    if thumb:
        cv2.line(image, corners[1], np.add(corners[1], (200, -150)).tolist(), (220, 170, 140), 80)
    return image


def overlap(first, second):
    """The intersection over union of two quadrilaterals."""
    first, second = np.float32(first), np.float32(second)
    shared = cv2.intersectConvexConvex(first, second)[0]
    return shared / (cv2.contourArea(first) + cv2.contourArea(second) - shared)


def bark(kind, seed):
    """A close-up with furrows, rings or spots."""
    cells = {"furrowed": (8, 60), "ringed": (60, 8), "spotted": (20, 20)}[kind]
    return cv2.resize(np.random.default_rng(seed).integers(60, 160, (*cells, 3), dtype=np.uint8), (200, 200))


def blobs(mask):
    figures = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2]
    left, top, width, height, _ = figures[1:][figures[1:, 4] > 30].T
    return np.column_stack([left, top, left + width, top + height])


class Portraits:
    """Finds the portraits of `card`, and is surest of one that is upright."""

    def detect(self, image):
        bounds = blobs((image[..., 2] < 60) & (image[..., :2].sum(axis=2) > 200))
        upright = [image[top + 2, left:right, 1].mean() > 200 for left, top, right, _ in bounds]
        return Boxes.upright(bounds, np.where(upright, 0.95, 0.75))

    def identity(self):
        return {"name": "Portraits"}


class Lines:
    def __init__(self, darkest=60):
        self.darkest = darkest

    def detect(self, image):
        bounds = blobs(image.max(axis=2) < self.darkest)
        return Boxes.upright(bounds, np.ones(len(bounds)))

    def identity(self):
        return {"name": "Lines", "darkest": self.darkest}


# What each code holds, and its width and height as shares of the page's width.
CODES = {
    "Code39": ("AB1234", 0.45, 0.1),
    "Code128": ("AB12345678", 0.4, 0.1),
    "PDF417": ("x1Y2" * 25, 0.5, 0.15),
    "QRCode": ("x1Y2" * 8, 0.2, 0.2),
    "DataMatrix": ("x1Y2" * 8, 0.15, 0.15),
}


def with_code(page, kind, angle):
    """Paste a code, with a quiet zone, in the middle of a page. Also return its mask."""
    text, *shares = CODES[kind]
    code = zxingcpp.create_barcode(text, getattr(zxingcpp.BarcodeFormat, kind))
    size = (np.multiply(shares, max(page.shape))).astype(int)
    drawn = np.array(zxingcpp.write_barcode_to_image(code, scale=6, add_quiet_zones=False))
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), angle, 1)
    matrix[:, 2] += (np.array(page.shape[1::-1]) - size) / 2
    mask = Boxes(Boxes.upright([0, 0, *size], [1]).corners @ matrix[:, :2].T + matrix[:, 2], [1]).mask(page.shape)
    page = page.copy()
    page[cv2.dilate(mask.astype(np.uint8), np.ones((31, 31))) > 0] = 255
    drawn = cv2.resize(drawn, size.tolist(), interpolation=cv2.INTER_AREA)
    page[mask] = cv2.warpAffine(drawn, matrix, page.shape[1::-1], borderValue=255)[mask][:, None]
    return page, mask
