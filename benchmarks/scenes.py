"""Simulated phone pictures of a page: on wood, keys, clutter or other papers, in a hand, in glare and in shade."""

import cv2
import numpy as np

SKINS = [(224, 172, 140), (190, 130, 100), (120, 80, 60), (240, 195, 175)]
WOODS = [(190, 130, 70), (90, 50, 30), (215, 185, 140), (60, 60, 60), (200, 200, 195), (130, 130, 135)]


def clouds(rng, shape, cells):
    return cv2.resize(rng.normal(size=cells).astype(np.float32), shape[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def any_colour(rng):
    return [rng.integers(0, 256, 3), np.full(3, rng.integers(0, 50)), rng.integers(215, 250, 3)][
        rng.integers(3)
    ].tolist()


def word(rng, length):
    return "".join(rng.choice(list("ABCDEFGHKLMNPRSTUWabcdeghkmnprstu0123456789"), length))


def table(rng, side, textures):
    """Return a square background, which is rotated and cropped later."""
    if rng.random() < 0.15:
        return cv2.resize(textures[rng.integers(len(textures))], (side, side))
    colour = WOODS[rng.integers(len(WOODS))] if rng.random() < 0.75 else any_colour(rng)
    grain = rng.uniform(0, 0.07) * clouds(rng, (side, side), (rng.integers(30, 300), 6))
    ground = (np.float32(colour) * (1 + grain)).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.3:
        ground[: rng.integers(side // 5, side // 2)] = any_colour(rng)
    if rng.random() < 0.3:
        pitch, top = rng.integers(55, 130), rng.integers(side // 5, side // 2)
        dark = rng.random() < 0.75
        board, key, ink = (
            (rng.integers(5, 25), rng.integers(30, 70), 220) if dark else (160, rng.integers(190, 240), 30)
        )
        ground[top - 20 : top + 6 * pitch + 20] = board
        for row in range(6):
            for x in range(-row * pitch // 3, side, pitch):
                y = top + row * pitch
                cv2.rectangle(ground, (x, y), (x + pitch - 12, y + pitch - 12), [int(key)] * 3, cv2.FILLED)
                label = word(rng, 1 if rng.random() < 0.85 else 4)
                cv2.putText(ground, label, (x + 8, y + pitch // 3), 0, pitch / 130, [ink] * 3, 1, cv2.LINE_AA)
    return ground


def paste(image, page, corners, rounding=0.0):
    height, width = page.shape[:2]
    mask = np.full((height, width), 255, np.uint8)
    if radius := int(rounding * min(height, width)):
        mask[:] = 0
        cv2.rectangle(mask, (radius, radius), (width - radius, height - radius), 255, cv2.FILLED)
        mask = 255 * (cv2.distanceTransform(255 - mask, cv2.DIST_L2, 3) <= radius).astype(np.uint8)
    matrix = cv2.getPerspectiveTransform(np.float32([(0, 0), (width, 0), (width, height), (0, height)]), corners)
    page = cv2.warpPerspective(page, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    mask = cv2.warpPerspective(mask, matrix, image.shape[1::-1])[..., None] / np.float32(255)
    return (page * mask + image * (1 - mask)).astype(np.uint8)


def litter(rng, image, papers):
    size = np.array(image.shape[1::-1])
    for _ in range(rng.integers(3) * (rng.random() < 0.5)):
        paper = papers[rng.integers(len(papers))]
        box = (rng.uniform(-0.2, 1.2, 2) * size).tolist(), rng.uniform(0.6, 1.2) * np.array(paper.shape[1::-1])
        image = paste(image, paper, np.roll(cv2.boxPoints((*box, rng.uniform(0, 360))), -1, axis=0))
    for _ in range(rng.integers(4, 30)):
        centre, colour = (rng.random(2) * size).astype(int), any_colour(rng)
        box = centre.tolist(), (rng.uniform(30, 450), rng.uniform(15, 110)), rng.uniform(0, 180)
        match rng.integers(5):
            case 0:
                cv2.ellipse(image, box, colour, cv2.FILLED, cv2.LINE_AA)
            case 1:
                cv2.ellipse(image, (box[0], rng.uniform(150, 900, 2), box[2]), colour, rng.integers(4, 14), cv2.LINE_AA)
            case 2:
                label = np.full((int(box[1][1]), int(box[1][0]), 3), colour, np.uint8)
                cv2.putText(label, word(rng, 7), (8, len(label) * 2 // 3), 0, len(label) / 70, any_colour(rng), 2)
                image = paste(image, label, np.roll(cv2.boxPoints(box), -1, axis=0))
            case _:
                cv2.fillConvexPoly(image, cv2.boxPoints(box).astype(np.int32), colour, cv2.LINE_AA)
    return image


def pose(rng, aspect, size):
    """Return the corners of a page as a camera sees it."""
    while True:
        tilt = cv2.Rodrigues(np.append(rng.normal(0, 0.22, 2), 0))[0]
        turn = (
            rng.normal(0, 0.15)
            + np.pi / 2 * rng.integers(4) * (rng.random() < 0.25)
            + rng.normal() * (rng.random() < 0.1)
        )
        flat = np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)]) * (aspect, 1, 0) / max(aspect, 1) / 2
        focal = rng.uniform(0.7, 1.1) * max(size)
        points = flat @ (tilt @ cv2.Rodrigues(np.array([0, 0, turn]))[0]).T
        points += (0, 0, focal / rng.uniform(0.45 * min(size), 0.98 * max(size)))
        corners = focal * points[:, :2] / points[:, 2:] + rng.normal(0.5, 0.1, 2) * size
        if np.abs(corners / size - 0.5).max() < (0.56 if rng.random() < 0.3 else 0.5):
            return corners.astype(np.float32)


def scene(rng, page, papers, textures):
    """Return a picture, and the corners of the `page` in it. With None for the page, there is only background."""
    size = [(540, 960), (720, 960), (960, 720), (960, 540)][rng.integers(4)]
    side, angle = 1300, rng.normal(0, 12) + 90 * (rng.random() < 0.3)
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), angle, 1)
    matrix[:, 2] -= (side - np.array(size)) / 2
    image, corners = cv2.warpAffine(table(rng, side, textures), matrix, size), None
    if rng.random() < 0.45:
        image = litter(rng, image, papers * (page is not None) or [np.full((600, 400, 3), 235, np.uint8)])
    if page is not None:
        corners = pose(rng, page.shape[1] / page.shape[0], size)
        held, skin = rng.random() < 0.3, SKINS[rng.integers(len(SKINS))]
        at, width = rng.integers(4), np.linalg.norm(corners[2] - corners[0])
        grip = corners[at] + rng.uniform(0, 0.7) * (corners[at - 1] - corners[at])
        outward = (grip - corners.mean(axis=0)) / np.linalg.norm(grip - corners.mean(axis=0))
        if held:
            image = cv2.GaussianBlur(image, (0, 0), rng.uniform(1, 4))
            cv2.line(
                image, grip.astype(int), (grip + 900 * outward).astype(int), skin, int(width * rng.uniform(0.3, 0.6))
            )
        shade = cv2.fillConvexPoly(
            np.zeros(size[::-1], np.float32), (corners + rng.normal(0, 6, 2)).astype(np.int32), 1
        )
        image = image * (1 - rng.uniform(0, 0.5) * cv2.GaussianBlur(shade, (0, 0), rng.uniform(1, 6)))[..., None]
        page = cv2.resize(
            page, None, fx=(scale := 1.2 * width / np.hypot(*page.shape[:2])), fy=scale, interpolation=cv2.INTER_AREA
        )
        image = paste(image, (page * rng.uniform(0.8, 1)).astype(np.uint8), corners, 0.06 * (rng.random() < 0.6))
        if held:
            tip = grip - outward * width * rng.uniform(-0.03, 0.12)
            thumb = np.multiply(skin, 1.05).tolist()
            cv2.line(image, tip.astype(int), (grip + 300 * outward).astype(int), thumb, int(width * 0.15), cv2.LINE_AA)
    light = rng.uniform(0.55, 1.15) * rng.normal(1, 0.05, 3) * (1 + 0.1 * clouds(rng, image.shape, (3, 3)))
    image = image * light.astype(np.float32)
    if page is not None and rng.random() < 0.25:
        spot = (rng.dirichlet(np.ones(4)) @ corners).tolist(), rng.uniform((20, 60), (70, 300)), rng.uniform(0, 180)
        image += cv2.GaussianBlur(cv2.ellipse(np.zeros(size[::-1], np.float32), spot, 140, -1), (0, 0), 9)[..., None]
    image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.3)) + rng.uniform(1, 4) * clouds(
        rng, image.shape, size[::-1]
    )
    encoded = cv2.imencode(".jpg", image.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR), corners


def roughly_scanned(rng, page):
    """Return a picture that the page fills, a little askew, with wider margins or a part cut off, in any light."""
    height, width = page.shape[:2]
    if rng.random() < 0.4:
        paper = np.median(page[::4, ::4], axis=(0, 1)).tolist()
        widths = (rng.uniform(0, 0.06, 4) * (height, height, width, width)).astype(int).tolist()
        page = cv2.copyMakeBorder(page, *widths, cv2.BORDER_CONSTANT, value=paper)
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), rng.normal(0, 2), rng.uniform(1, 1.05))
    page = cv2.warpAffine(page, matrix, page.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    page = cv2.resize(np.rot90(page, rng.integers(4)), None, fx=rng.uniform(0.8, 1), fy=rng.uniform(0.8, 1))
    return (page * rng.uniform(0.6, 1) * (1 + 0.06 * clouds(rng, page.shape, (3, 3)))).clip(0, 255).astype(np.uint8)
