"""A table's cells that give an image, or a box in one."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from turnout.heads.errors import BadRequest
from turnout.heads.images import Asset
from turnout.heads.images.forms import read_asset
from turnout.heads.questions import Edges
from turnout.training.importing.tables.cells import cell_text
from turnout.training.importing.tables.columns import Column

BoxUnits = Literal["pixels", "fractions"]
# In the order of `Edges`. No name here means a width, a height or a centre, so none can be misread.
BOX_COLUMNS = [
    Column(names, "those names, since --box reads them")
    for names in (
        ("top", "ymin", "y_min"),
        ("bottom", "ymax", "y_max"),
        ("left", "xmin", "x_min"),
        ("right", "xmax", "x_max"),
    )
]
MAY_BE_THOUSANDS = re.compile(r"[1-9][.,]\d{3}")  # As pixels, 1,200 would otherwise be read as 1.2.
OVERSHOOT = 0.01  # An edge may be this far outside the image, as a fraction. Some tools count pixels from 1.


def image_in(cell: Any, folder: Path) -> Asset | None:
    """A path that starts from `folder`, a data URL, or bytes, as in the Parquet files of Hugging Face's `datasets`.

    None for an empty cell. Nothing is opened here.
    """
    if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"}:
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return Asset(cell) if cell else None
    if not (text := cell_text(cell)):
        return None
    if text.startswith("data:") or "://" in text[:12]:
        return read_asset(text, "image")
    if not text.isprintable() or max(map(len, text.split("/"))) > 255:
        raise BadRequest("image: this is no file's name.")
    path = folder / text
    if "\\" in text and not path.exists():  # The table was made on Windows.
        path = folder / text.replace("\\", "/")
    return Asset(path.absolute(), f"image {text}")


def box_in(cells: Sequence[Any], units: BoxUnits, image: Asset) -> Edges | None:
    """`cells` are those of `BOX_COLUMNS`. None if they are no rectangle in the image, in these units."""
    texts = [cell_text(cell) for cell in cells]
    if units == "pixels" and any(map(MAY_BE_THOUSANDS.fullmatch, texts)):
        return None
    try:
        numbers = [float(text.replace(",", ".")) for text in texts]
    except ValueError:
        return None
    if not all(map(math.isfinite, numbers)):
        return None
    if units == "pixels":
        if max(numbers) <= 1:  # These are fractions.
            return None
        width, height = image.decode().pixels.size
        numbers = [number / side for number, side in zip(numbers, (height, height, width, width), strict=True)]
    if min(numbers) < -OVERSHOOT or max(numbers) > 1 + OVERSHOOT:
        return None
    return Edges.read(Edges(*(round(min(max(number, 0.0), 1.0), 6) for number in numbers)).as_json())


def with_relative_paths(case: dict[str, Any], folder: Path) -> dict[str, Any]:
    """For a file of cases in `folder`, so that it can be moved together with its images."""

    def relative(image: Any) -> Any:
        if not isinstance(image, dict) or "path" not in image:
            return image
        path = Path(image["path"])
        try:
            # Only the folders are resolved: an image may be a link to a file that is named by its digest.
            return {"path": Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()}
        except ValueError:  # They are on different drives.
            return image

    changes: dict[str, Any] = {}
    if "images" in case:
        changes["images"] = list(map(relative, case["images"]))
    if "assets" in case:
        changes["assets"] = {name: relative(image) for name, image in case["assets"].items()}
    return case | changes if changes else case
