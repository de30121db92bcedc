"""Builds a small detector in the forms in which the YOLO family is exported, and images for it."""

import numpy as np

from helpers.checks import parse

HEIGHT, WIDTH, CELL = 48, 64, 8


def detector(form="xywh", *, rows=False, objectness=False, shift=0):
    """Each cell has a box of about three cells. Its three classes score the cell's red, green and blue."""
    text = f"""(float[1,3,{HEIGHT},{WIDTH}] images) => (output0) {{
        moves = Conv<strides=[{CELL},{CELL}]>(images, box_weights) flat = Reshape(moves, four)
        shifts = Mul(flat, reach) boxes = Add(shifts, grid)
        logits = Conv<strides=[{CELL},{CELL}]>(images, score_weights, bias) listed = Reshape(logits, scored)
        scores = Sigmoid(listed) joined = Concat<axis=1>(boxes, scores)
        output0 = Transpose<perm={[0, 2, 1] if rows else [0, 1, 2]}>(joined)
    }}"""
    y, x = (np.mgrid[:HEIGHT:CELL, :WIDTH:CELL].reshape(2, -1) + CELL / 2).astype(np.float32)
    grid = [x, y, 0 * x + 24, 0 * y + 20] if form == "xywh" else [x - 12, y - 10, x + 12, y + 10]
    colours = np.float32(8 * np.eye(3) - 3)
    colours, bias = (np.vstack([[1, 1, 1], colours]), [0, -1, -1, -1]) if objectness else (colours, [-2, -2, -2])
    return parse(
        text,
        box_weights=np.random.default_rng(0).normal(0, 0.03, (4, 3, CELL, CELL)).astype(np.float32),
        score_weights=np.float32(colours[..., None, None] * np.ones((CELL, CELL)) / CELL**2),
        bias=np.float32(bias) + shift,
        four=np.int64([1, 4, -1]),
        scored=np.int64([1, len(bias), -1]),
        reach=np.float32(2),
        grid=np.stack(grid)[None],
    )


def images(count):
    """Each cell has a colour of its own."""
    colours = np.random.default_rng(1).integers(0, 256, (count, HEIGHT // CELL, WIDTH // CELL, 3), np.uint8)
    return colours.repeat(CELL, 1).repeat(CELL, 2)
