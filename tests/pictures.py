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
