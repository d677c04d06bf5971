"""Every image of the cases, encoded once. The vectors lie in a file, so memory does not grow with the images."""

import logging
import random
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from turnout.engine.patches.tower import PatchTower
from turnout.heads.errors import NotFinite, TurnoutError
from turnout.heads.formats.patches import SquareImages
from turnout.heads.images import Asset
from turnout.heads.patches.locator import closeness_to_middle
from turnout.heads.patches.projection import Projection, normalised
from turnout.heads.questions import Edges
from turnout.training.output.workspace import Workspace

log = logging.getLogger(__name__)

WIDTH = 192
SAMPLED_PATCHES = 1 << 17  # The projection is fitted on as many images as have this many, which are held whole.
BOX_SHARE = 0.5  # Patches in boxes are few, and count for this much, so that what tells targets apart is kept.
OVERALL_LENGTH = 8.0  # Of `ImageVectors.overall`, on average.
IMAGES_BETWEEN_SAVES = 32
PROGRESS = "encoded"


@dataclass(frozen=True)
class Store:
    projection: Projection
    number_of: Mapping[bytes, int]  # By an image's digest.
    patches: Tensor  # [images, rows, columns, width] in float16, mapped from the file.
    overall: Tensor  # [images, the tower's width]
    device: torch.device  # Where the head is fitted.

    def patches_of(self, numbers: Tensor) -> Tensor:
        return self.patches[numbers].to(self.device).float()


def encode_all(
    images: Sequence[Asset],
    boxes: Mapping[bytes, Sequence[Edges]],
    tower: PatchTower,
    squares: SquareImages,
    work: Workspace,
    seed: int,
) -> Store:
    """`boxes` has the labelled ones, by their image's digest. An interrupted run goes on from what it had saved."""
    distinct = sorted({image.digest: image for image in images}.values(), key=lambda image: image.digest)
    random.Random(seed).shuffle(distinct)  # So that the first ones are a fair sample.
    width = min(WIDTH, tower.width)
    saved = work.load(PROGRESS)
    grid_shape = (squares.patches_along, squares.patches_along, width)
    record = np.dtype([("patches", np.float16, grid_shape), ("overall", np.float32, (tower.width,))])
    file = _mapped_file(work, record, len(distinct), is_new=not saved)
    projection, done = Projection(tower.width, width), saved["count"] if saved else 0
    if saved:
        projection.load_state_dict(saved["projection"])
        log.info("Going on from the %s images that were encoded already.", f"{done:,}")
    progress = tqdm(desc="Encoding the images", total=len(distinct), initial=done, unit="image")

    def encoded(some: Sequence[Asset]) -> list[Tensor]:
        grids = []
        for start in range(0, len(some), tower.views_at_once):
            batch = [squares.segments(image) for image in some[start : start + tower.views_at_once]]
            vectors = iter(tower.vectors([segment for segments in batch for segment in segments]))
            grids += [squares.joined([next(vectors) for _ in segments]) for segments in batch]
            progress.update(len(batch))
        if not all(grid.isfinite().all() for grid in grids):
            raise NotFinite("The vision tower produced NaN or infinity. Try --dtype float32.")
        return grids

    sample_size = max(1, SAMPLED_PATCHES // squares.patches_along**2)
    with progress:
        while done < len(distinct):
            some = distinct[done : done + (min(IMAGES_BETWEEN_SAVES, sample_size) if done else sample_size)]
            grids = encoded(some)
            if not done:
                _fit_projection(projection, grids, [boxes.get(image.digest, ()) for image in some])
            for grid in grids:
                vectors = projection(grid)
                file[done] = vectors.patches.numpy(), vectors.overall.numpy()
                done += 1
            file.flush()
            work.save(PROGRESS, {"projection": projection.state_dict(), "count": done})
    number_of = {image.digest: number for number, image in enumerate(distinct)}
    patches, overall = torch.from_numpy(file["patches"]), torch.from_numpy(file["overall"]).clone()
    return Store(projection, number_of, patches, overall, tower.tower.device)


def _mapped_file(work: Workspace, record: np.dtype, count: int, is_new: bool) -> np.memmap:
    # A mapped file that meets a full disk kills the process, so the room is checked first.
    needed, free = count * record.itemsize, shutil.disk_usage(work.root).free
    if is_new and needed > free:
        raise TurnoutError(
            f"The vectors of {count:,} images need {needed / 1e9:,.1f} GB in {work.root} while training runs, and "
            f"{free / 1e9:,.1f} GB is free. Choose an --output on a larger disk."
        )
    return np.memmap(work.root / f"patches-{work.run_id}.bin", record, "w+" if is_new else "r+", shape=count)


def _fit_projection(projection: Projection, grids: Sequence[Tensor], boxes: Sequence[Sequence[Edges]]) -> None:
    """The principal components of the patches, each scaled to a variance of 1."""
    rows, columns, tower_width = grids[0].shape
    centre, products, means = torch.zeros(tower_width).double(), torch.zeros(tower_width, tower_width).double(), []
    for grid, its_boxes in zip(grids, boxes, strict=True):
        patches = normalised(grid).flatten(0, 1)
        shares = torch.full((rows * columns,), 1 / (rows * columns))
        if its_boxes:
            shares = shares.lerp(closeness_to_middle(torch.tensor(its_boxes), rows, columns).mean(0), BOX_SHARE)
        centre += shares @ patches / len(grids)
        products += patches.T @ (shares[:, None] * patches) / len(grids)
        means.append(patches.mean(0))
    variances, directions = torch.linalg.eigh(products - centre.outer(centre))
    width = projection.directions.shape[1]
    # The floor keeps a direction in which the sample hardly varies from magnifying mere rounding.
    spreads = (variances[-width:].clamp(min=0) + 1e-4 * variances[-1] + 1e-6).sqrt()
    projection.centre.copy_(centre)
    projection.directions.copy_(directions[:, -width:] / spreads)

    overall = torch.stack(means)
    overall_variances = overall.var(0, correction=0)
    overall_spreads = (overall_variances + 0.1 * overall_variances.mean() + 1e-6).sqrt()
    projection.overall_centre.copy_(overall.mean(0))
    projection.overall_scale.copy_(OVERALL_LENGTH / tower_width**0.5 / overall_spreads)
