"""Loading a function or a class that the user names as `FILE.py:name`."""

import sys
import traceback
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from turnout.heads.errors import TurnoutError


def load_callable(reference: str) -> Callable[..., Any]:
    """The file runs once, however many names are taken from it. As a script can, it may import its neighbours."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise TurnoutError(f"{reference!r} must name a Python file and something in it, as in FILE.py:name.")
    if not Path(file).is_file():
        raise TurnoutError(f"Cannot load {reference}: there is no file {file}.")
    module = _module_at(Path(file))
    found = getattr(module, name, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise TurnoutError(f"{file} has no function or class named {name!r}. It defines: {', '.join(own) or 'none'}.")
    return found


def describe_error(error: BaseException) -> str:
    """For an error that was caught where the user's code was called: its traceback from there on."""
    users_frames = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, users_frames)).rstrip()


def _module_at(path: Path) -> ModuleType:
    # Named by its whole path, so that a user's `queue.py` does not replace Python's. A dot would mean a package.
    name = f"file:{path.resolve()}".replace(".", "%2E")
    if name in sys.modules:
        return sys.modules[name]
    spec = spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)  # Dataclasses look their module up there.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        # Compiled here, so that no cached bytecode is left beside the file or taken from an earlier draft.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise TurnoutError(f"Cannot load {path}:\n{describe_error(error)}") from None
    return module
