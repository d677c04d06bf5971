"""A folder of images as a table. Each image is a row, and the folder that it is in names its label."""

from collections.abc import Iterator
from pathlib import Path

from turnout.heads.errors import TurnoutError
from turnout.training.importing.summary import Skips
from turnout.training.importing.tables.columns import Columns, Row
from turnout.training.importing.tables.grid import Grid

# HEIC and the rest of the second line cannot be decoded. They are listed so that each gets a message that says so.
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".heic", ".heif", ".svg"),
}
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
STRAY_FILES = "files among the images that are hidden, or are not images"
LOOSE_IMAGES = "images that are in no label's folder"


def holds_images(folder: Path) -> bool:
    return any(_is_image(file, folder) for file in _files_in(folder))


def read_image_folder(folder: Path, columns: Columns, skips: Skips) -> Grid:
    """A folder that has images but no folders of them is one label itself, as in `turnout import cats dogs`."""
    images = []
    for file in _files_in(folder):
        if _is_image(file, folder):
            images.append(file.relative_to(folder))
        else:
            skips.add(STRAY_FILES, str(file))
    if not images:
        raise TurnoutError(f"{folder} holds no images.")
    if not columns.labels:
        return _grid(folder, columns, [[image.as_posix()] for image in images], [])

    in_folders = [image for image in images if len(image.parts) > 1]
    if not in_folders:
        return _grid(folder, columns, [[image.as_posix(), folder.resolve().name] for image in images], [])
    labels = sorted({image.parts[0] for image in in_folders})
    if SPLIT_NAMES.issuperset(map(str.casefold, labels)):
        raise TurnoutError(
            f"The folders in {folder} ({', '.join(labels)}) look like parts of a data set, and not like labels. "
            f"Import one at a time, as in: turnout import {folder / labels[0]} -o {labels[0]}.jsonl"
        )
    for image in images:
        if len(image.parts) == 1:
            skips.add(LOOSE_IMAGES, str(folder / image))
    is_nested = any(len(image.parts) > 2 for image in in_folders)
    notes = [f"Images in deeper folders got the label of the folder directly in {folder}."] if is_nested else []
    return _grid(folder, columns, [[image.as_posix(), image.parts[0]] for image in in_folders], notes)


def _grid(folder: Path, columns: Columns, cells: list[list[str]], notes: list[str]) -> Grid:
    header = ["image", *(column.names[0] for column in columns.labels[:1])]
    if missing := columns.missing_from(header):
        raise TurnoutError(
            f"{folder} is a folder of images, so it has no column {missing[0].describe()}. "
            "For texts, boxes or several questions, list the images in a table."
        )

    def rows() -> Iterator[Row]:
        return ((str(folder / row[0]), row) for row in cells)

    return Grid(str(folder), header, rows, notes)


def _is_image(file: Path, folder: Path) -> bool:
    """macOS leaves a hidden `._` file beside each image, and a copy of those in `__MACOSX` when it makes a zip."""
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    return file.suffix.lower() in IMAGE_SUFFIXES and not is_hidden


def _files_in(folder: Path, outer: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order. Unlike `rglob`, it follows links to folders, unless one leads back to a folder that it is in."""
    if (real := folder.resolve()) in outer:
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from _files_in(path, outer | {real})
        else:
            yield path
