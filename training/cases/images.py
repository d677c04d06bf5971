"""The images of a set of cases: that they open, and that the copies of one stay on the same side of every split."""

from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from turnout.heads.cases import Case
from turnout.training.cases.truth import group_key, image_keys


def have_images(cases: Iterable[Case]) -> bool:
    return any(case.has_images for case in cases)


def with_copies_grouped(cases: Sequence[Case]) -> tuple[list[Case], list[str]]:
    """The cases, with any groups that share an image made one, and a line that says so."""
    if not have_images(cases):
        return list(cases), []
    keys = [group_key(case) for case in cases]
    joined = DisjointSet(keys)
    first_group_with: dict[str, str] = {}
    for key, case in zip(keys, cases, strict=True):
        for image in image_keys(case):
            joined.merge(first_group_with.setdefault(image, key), key)
    name_of = {key: f"images of {min(some)}" for some in joined.subsets() if len(some) > 1 for key in some}
    if not name_of:
        return list(cases), []
    regrouped = [
        case.model_copy(update={"group": name_of[key]}) if key in name_of else case
        for key, case in zip(keys, cases, strict=True)
    ]
    return regrouped, [f"{len(name_of):,} groups share images, so they count as {len(set(name_of.values())):,}."]
