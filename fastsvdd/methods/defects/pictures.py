"""Draws a flagged photograph for the person who must act on it."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastsvdd.data.images import ImageRows, resized
from fastsvdd.methods.defects.findings import Finding, enlarged

_SMALLEST, _LARGEST = 640, 2048  # The longer side of each half, in pixels.
_COLD, _HOT = 0.7, 1.3  # Shares of the threshold: where the colour begins, and where it is red at the earliest.
_YELLOW, _RED, _WHITE, _DARK = (255, 210, 0), (230, 0, 0), (255, 255, 255), (32, 32, 32)
_OPACITY = 0.6
_BOXES_NUMBERED = 9


def picture(rows: ImageRows, row: int, finding: Finding, threshold: float) -> Image.Image:
    """The photograph with its boxes, so that nothing hides the defect, and beside it the same under its heat map."""
    longest = max(finding.size)
    scale = min(max(longest, _SMALLEST), _LARGEST) / longest
    width, height = (max(1, round(side * scale)) for side in finding.size)
    plain = resized(rows.read(row, width * height), rows.levels, (width, height)).clip(0, 1).transpose(
        1, 2, 0
    ) * np.full(3, 255, np.float32)
    scores = enlarged(finding.patch_scores(), (width, height))[..., None] / threshold
    heat = ((scores - _COLD) / (max(_HOT, scores.max()) - _COLD)).clip(0, 1)
    colours, opacity = _YELLOW + heat * np.subtract(_RED, _YELLOW), _OPACITY * np.minimum(1, 4 * heat)
    halves = [
        Image.fromarray(values.round().astype(np.uint8)) for values in (plain, plain + opacity * (colours - plain))
    ]

    line = max(2, max(width, height) // 300)
    font, gap, banner = ImageFont.load_default(9 * line), 3 * line, 28 * line
    defects = finding.defects(threshold)
    draw = ImageDraw.Draw(halves[0])
    for number, defect in enumerate(defects, 1):
        left, top, right, bottom = (round(edge * scale) for edge in defect[:4])
        box = max(0, left - line), max(0, top - line), min(width - 1, right + line), min(height - 1, bottom + line)
        draw.rectangle(box, outline=_RED, width=line)
        if len(defects) > 1 and number <= _BOXES_NUMBERED:
            place = box[0] + line, box[1] - 11 * line if box[1] > 11 * line else min(box[3], height - 11 * line)
            draw.text(place, str(number), _WHITE, font, stroke_width=line, stroke_fill=_RED)

    second = (0, height + gap) if width > 1.5 * height else (width + gap, 0)
    sheet = Image.new("RGB", (max(second[0] + width, _SMALLEST), banner + second[1] + height), _DARK)
    sheet.paste(halves[0], (0, banner))
    sheet.paste(halves[1], (second[0], banner + second[1]))
    count = f"{len(defects)} defect{'s' * (len(defects) != 1)}"
    caption = f"{rows.name(row)}\n{count}; the score is {finding.score / threshold:.2f} times the threshold"
    ImageDraw.Draw(sheet).text((gap, gap), caption, _WHITE, font)
    return sheet
