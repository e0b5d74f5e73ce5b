"""Read any image file or array as upright 8-bit RGB, and resize or warp it."""

import os
from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

#: An array of (height, width, 3) RGB values from 0 to 255, or of (height, width) for a mask or a grey image.
Pixels: TypeAlias = NDArray[Any]
#: A path, a Pillow image, or a grey or RGB array, with or without alpha.
ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image | Pixels

#: An image with more pixels than this is refused before it is decoded.
MAX_PIXELS = 80_000_000
# Larger images are scaled down to this. No detector needs more, even if the subject fills only a third of the frame.
_WORKING_SIDE = 2400
_LEAST_SIDE = 8
# Naming the formats keeps Pillow from handing a PostScript file to an interpreter.
_FORMATS = "JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM"
_DEEP_FORMATS = "PNG", "TIFF"


class ImageError(ValueError):
    """Raised when an image cannot be used. A reader records the reason, and continues with the rest of the batch."""


def read_image(image: Any) -> Pixels:
    """Read a path, a Pillow image or an array that is grey, RGB or either with alpha."""
    if isinstance(image, np.ndarray):
        return _as_rgb(image)
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise TypeError(f"An image is a path, an array or a Pillow image, not {type(image).__name__}.")
    try:
        if isinstance(image, Image.Image):
            if image.format not in _DEEP_FORMATS or not _is_unread(image):
                return _decoded(image)
            image = vars(image)["filename"]
        # Given a path, Pillow memory-maps an uncompressed TIFF and then rotates it wrongly, so it is given a file.
        with open(image, "rb") as file, Image.open(file, formats=_FORMATS) as opened:
            _require_size(opened.height, opened.width)
            if opened.format in _DEEP_FORMATS and opened.mode in ("RGB", "RGBA") and ";16" in str(opened.tile):
                return _deep_colour(image)
            # A large JPEG decodes several times faster at a fraction of its size.
            opened.draft(None, (_WORKING_SIDE // 2,) * 2)
            return _decoded(opened)
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise ImageError("it is not a JPEG, PNG, TIFF, WebP, BMP, GIF or PNM image") from None
    except (EOFError, OSError, SyntaxError, ValueError) as error:
        raise ImageError(f"it cannot be read ({getattr(error, 'strerror', None) or error})") from error


def resized(image: Pixels, scale: Any) -> Pixels:
    """Scale by one factor, or by one for x and one for y."""
    size = np.maximum(np.multiply(image.shape[1::-1], scale).round(), 1).astype(int).tolist()
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if np.min(scale) < 1 else cv2.INTER_LINEAR)


def with_long_side(image: Pixels, side: int) -> Pixels:
    return resized(image, side / max(image.shape[:2]))


def shrunk(image: Pixels, side: int) -> Pixels:
    """Return a copy whose longer side is at most `side`."""
    return with_long_side(image, min(side, max(image.shape)))


def clockwise(corners: Pixels) -> Pixels:
    """Put four corners in order, from the top left."""
    offsets = corners - corners.mean(axis=0)
    return corners[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))].astype(np.float32)


def warped(image: Pixels, corners: Pixels, aspect: float | None = None) -> Pixels:
    """Warp a quadrilateral to an upright rectangle. `aspect` is the rectangle's width divided by its height."""
    corners = clockwise(corners)
    sides = np.linalg.norm(corners - np.roll(corners, -1, axis=0), axis=1)
    size = (sides[:2] + sides[2:]) / 2
    if aspect is not None:
        size = np.sqrt(size.prod() * np.array([aspect, 1 / aspect]))
    width, height = (max(_LEAST_SIDE, round(side)) for side in size)
    target = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    transform = cv2.getPerspectiveTransform(corners - 0.5, target - 0.5)
    return cv2.warpPerspective(image, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)


def _require_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ImageError(f"it has {width} x {height} pixels, more than the limit of {MAX_PIXELS:,}")
    if min(height, width) < _LEAST_SIDE:
        raise ImageError(f"it has only {width} x {height} pixels")


def _is_unread(image: Any) -> bool:
    """Tell whether a Pillow image is still the undecoded first frame of a file."""
    return bool(getattr(image, "tile", None) and image.tell() == 0 and os.path.isfile(image.filename))


def _deep_colour(path: Any) -> Pixels:
    """Read 16-bit colour with OpenCV. Pillow keeps the upper 8 bits, which are nearly empty for a 12-bit camera."""
    content = np.fromfile(path, np.uint8)
    values = cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ImageError("it cannot be read (its pixels are damaged)")
    if values.shape[2] == 4 and values[..., 3].min() < values[..., 3].max():
        return _as_rgb(values[..., [2, 1, 0, 3]])
    # Only without alpha does OpenCV apply the orientation in every format.
    return _as_rgb(cv2.imdecode(content, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)[..., ::-1])


def _decoded(image: Image.Image) -> Pixels:
    _require_size(image.height, image.width)
    upright = ImageOps.exif_transpose(image)
    deep = upright.mode.startswith(("I", "F"))
    return _as_rgb(np.asarray(upright if deep else upright.convert("RGBA" if upright.has_transparency_data else "RGB")))


def _as_rgb(values: Pixels) -> Pixels:
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or not 1 <= values.shape[2] <= 4 or values.dtype.kind not in "biuf":
        raise ImageError(f"it is an array of {values.dtype} with the shape {values.shape}, and so no image")
    _require_size(*values.shape[:2])
    if values.dtype != np.uint8:
        if not (np.isfinite(values).all() and values.min() >= 0):
            raise ImageError("it has values that are negative or not finite")
        # The white level is inferred: cameras store 10, 12 or 14 bits in 16, and floats run up to 1 or to 255.
        brightest = float(values.max())
        white = next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if brightest < 2**bits - 0.5), brightest)
        values = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    if max(values.shape) > _WORKING_SIDE:
        values = np.atleast_3d(with_long_side(values, _WORKING_SIDE))
    if values.shape[2] in (2, 4):
        colour, alpha = values[..., :-1], values[..., -1:] / np.float32(255)
        # Transparency is composited on white, unless the subject is white itself.
        ground = 0 if (alpha * colour).mean() > 230 * alpha.mean() else 255
        values = (alpha * colour + (1 - alpha) * ground).round().astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(values, (*values.shape[:2], 3)))
