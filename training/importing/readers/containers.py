"""Finding records inside whatever an export wraps them in: pages, batches, results or a key of its own."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from turnout.training.episodes import shapes
from turnout.training.episodes.values import Json, decoded
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

MAX_DEPTH = 8
MAX_FIELD_CHARS = 2000
METADATA_FIELDS = ("metadata", "extra", "info", "reward_info", "report", "verifier_result", "rewards", "feedback_stats")
# A container's fields describe what these lists hold. Of other lists they do not: a page's `success` is not a run's.
LISTS_OF_ONE_RUN = ("spans", "observations", "runs", "child_runs", "child_spans", "children")


class Found(NamedTuple):
    place: str
    record: Json
    outer_fields: Json  # What the objects around it say, such as a trace's id or a task's.


def find_all(records: Iterable[Record], is_wanted: Callable[[Json], bool], what: str, skips: Skips) -> Iterator[Found]:
    """`what` names the wanted thing, for the count of records that have none."""
    for place, record in records:
        found: list[Found] = []
        with skip_if_malformed(place, skips):
            found += find(place, record, is_wanted, {})
            if not found:
                skips.add(f"records that hold no {what}", place)
        yield from found


def find(place: str, value: Any, is_wanted: Callable[[Json], bool], outer: Json) -> Iterator[Found]:
    """It does not look inside an object that is wanted."""
    return _find(place, value, is_wanted, (outer,), MAX_DEPTH)


def _find(
    place: str, value: Any, is_wanted: Callable[[Json], bool], outer: tuple[Json, ...], depth_left: int
) -> Iterator[Found]:
    value = decoded(value)
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, list) and shapes.is_conversation(item):
                item = {"messages": item}
            if isinstance(item, dict | list):
                yield from _find(f"{place}[{index}]", item, is_wanted, outer, depth_left)
    elif isinstance(value, dict) and is_wanted(value):
        yield Found(place, value, {name: field for fields in outer for name, field in fields.items()})
    elif isinstance(value, dict) and depth_left:
        tools = value.get("tools") or outer[-1].get("tools")  # Those of a container are shared by all that it holds.
        shared = {"tools": tools} if tools else {}
        described = (*outer, describing_fields(value) | shared)
        for name, inner in value.items():
            if inner and isinstance(inner, dict | list | str):
                is_about_inner = not isinstance(inner, list) or name in LISTS_OF_ONE_RUN
                yield from _find(place, inner, is_wanted, described if is_about_inner else (shared,), depth_left - 1)


def describing_fields(record: Json) -> Json:
    """Its short values and its metadata. These are kept for every model call, so its messages must stay out."""
    fields: Json = {
        name: value
        for name, value in record.items()
        if isinstance(value, int | float) or (isinstance(value, str) and len(value) <= MAX_FIELD_CHARS)
    }
    for name in METADATA_FIELDS:
        if record.get(name) and isinstance(metadata := decoded(record[name]), dict):
            fields[name] = {key: value for key, value in metadata.items() if key != "attributes"}
    if record.get("scores"):
        fields["scores"] = record["scores"]
    return fields
