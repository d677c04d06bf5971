"""The process in which a user's task runs. It answers one call at a time, in JSON, and never imports torch.

A call is `[method, argument]`. A reply is `{"value": ...}`, or `{"error": TEXT}`.
"""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.training.user_code import describe_error, load_callable

WATCHED_TEACHER_CALLS = 5  # The first calls of `teacher()` in a process are checked for changes to the task.
PLAIN_TYPES = (bool, int, float, str, list, tuple, dict, set)


class TaskHost:
    """Calls the task, and checks that what it returns has the shape of the contract."""

    def __init__(self) -> None:
        self._task: Any = None
        self._teacher_calls = 0

    def start(self, reference: str) -> dict[str, Any]:
        self._task = load_callable(reference)()
        for method in ("reset", "step", "teacher"):
            if not callable(getattr(self._task, method, None)):
                raise TurnoutError(f"{reference} has no {method}(). A task needs reset(), step() and teacher().")
        version = getattr(self._task, "teacher_version", None)
        return {
            "teacher_version": None if version is None else str(version),
            "teacher_has_side_effects": getattr(self._task, "teacher_has_side_effects", None),
            "state_options": getattr(self._task, "state_options", None),
        }

    def reset(self, seed: int) -> dict[str, Any]:
        returned = self._task.reset(seed=seed)
        match returned:
            case (request, Mapping() as info):
                return {"request": _with_inline_images(request), "is_error": bool(info.get("is_error"))}
        raise TurnoutError(f"reset() must return (request, info), where info is a dict. It returned {shown(returned)}.")

    def step(self, answers: dict[str, Any]) -> dict[str, Any]:
        returned = self._task.step(answers)
        match returned:
            case (request, reward, terminated, truncated, Mapping() as info):
                pass
            case _:
                raise TurnoutError(
                    "step() must return (request, reward, terminated, truncated, info), where info is a dict. "
                    f"It returned {shown(returned)}."
                )
        if not isinstance(reward, Real) or not abs(float(reward)) < float("inf"):
            raise TurnoutError(f"step() must return a finite number as its reward. It returned {shown(reward)}.")
        if not terminated and not truncated:
            request = _with_inline_images(request)
            return {"request": request, "reward": float(reward), "is_error": bool(info.get("is_error"))}
        # Wrappers that limit an episode's length know nothing of success, so a truncated one may leave it out.
        succeeded = info.get("is_success", None if terminated else False)
        if succeeded not in (True, False):
            raise TurnoutError(
                f'At the end, step() must give info["is_success"] as True or False. Its info was {shown(info)}.'
            )
        ending = "terminated" if terminated else "truncated"
        return {"reward": float(reward), "ending": ending, "succeeded": bool(succeeded)}

    def teacher(self, _: None) -> dict[str, Any]:
        self._teacher_calls += 1
        is_watched = self._teacher_calls <= WATCHED_TEACHER_CALLS
        before = self._attributes() if is_watched else {}
        labels = self._task.teacher()
        if not isinstance(labels, Mapping):
            raise TurnoutError(f"teacher() must return a dict of labels by question. It returned {shown(labels)}.")
        after = self._attributes() if is_watched else {}
        return {"labels": labels, "changed": [name for name, value in after.items() if before.get(name) != value]}

    def close(self, _: None) -> None:
        if callable(getattr(self._task, "close", None)):
            self._task.close()

    def _attributes(self) -> dict[str, str]:
        attributes = getattr(self._task, "__dict__", {})
        return {name: repr(value) for name, value in attributes.items() if isinstance(value, PLAIN_TYPES)}


def shown(value: Any) -> str:
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring, brief.maxother = 3, 60, 60
    return brief.repr(value)


def _with_inline_images(request: Any) -> Any:
    """A task may give an image as bytes, a path or a Pillow image. A file is read now, since it may be written over."""
    if not isinstance(request, Mapping) or not (request.get("assets") or request.get("images")):
        return request
    from turnout.heads.images.forms import read_image_fields

    images = read_image_fields(dict(request), Path.cwd())
    return {
        **request,
        "assets": {reference: asset.as_inline_json() for reference, asset in images.get("assets", {}).items()},
        "images": [asset.as_inline_json() for asset in images.get("images", ())],
    }


def _as_json_value(value: Any) -> Any:
    """For what tasks commonly return in place of a JSON value."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_unset=True)
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise TypeError(f"{shown(value)} is not a JSON value")


def _reply(host: TaskHost, method: str, argument: Any) -> str:
    try:
        value = getattr(host, method)(argument)
    except TurnoutError as error:
        return json.dumps({"error": str(error)})
    except (Exception, SystemExit) as error:
        if error.__traceback__:  # `describe_error` leaves out one frame of ours, and here there are two.
            error.__traceback__ = error.__traceback__.tb_next
        what = "Making the task" if method == "start" else f"{method}()"
        return json.dumps({"error": f"{what} raised {type(error).__name__}: {error}\n{describe_error(error)}"})
    try:
        return json.dumps({"value": value}, default=_as_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        return json.dumps({"error": f"{method}() returned something that cannot be sent as JSON: {error}."})


def serve_calls(descriptor: int) -> None:
    host = TaskHost()
    with Connection(descriptor) as connection:
        try:
            while True:
                method, argument = json.loads(connection.recv_bytes())
                connection.send_bytes(_reply(host, method, argument).encode())
        except (EOFError, ConnectionError):
            return
