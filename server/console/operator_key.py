"""The operator's key. It opens recorded requests, which one caller must not be able to read of another."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile

from turnout.heads.errors import TurnoutError
from turnout.server.errors import Unauthorized
from turnout.server.intake.access import check_key
from turnout.server.options import ServerOptions


class ConsoleAccess:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._operator_key = options.operator_key
        if key_file := options.operator_key_file:
            self._operator_key = _read_or_make(key_file)

    def check_caller(self, headers: Mapping[str, str]) -> None:
        """For what any caller may see and do. The operator may too."""
        if not self._is_operator(headers):
            check_key(headers, self._options.keys)

    def check_operator(self, headers: Mapping[str, str]) -> None:
        if self._is_operator(headers):
            return
        if self._options.operator_key_file:
            where = "It is in the file beside the recording whose name ends in .key."
        elif self._operator_key:
            where = "It is the one that the server was given as TURNOUT_OPERATOR_KEY."
        else:
            where = "This server has none. Start it with --record or with TURNOUT_OPERATOR_KEY."
        raise Unauthorized(f"This needs the operator's key, which callers do not have. {where}")

    def _is_operator(self, headers: Mapping[str, str]) -> bool:
        if not self._operator_key:
            return False
        try:
            check_key(headers, [self._operator_key])
        except Unauthorized:
            return False
        return True


def _read_or_make(path: Path) -> str:
    """Only the recording's owner can read the file. It appears whole, and the first replica to make it wins."""
    try:
        if not path.exists():
            with NamedTemporaryFile("w", dir=path.parent) as draft:
                print(secrets.token_urlsafe(24), file=draft, flush=True)
                path.hardlink_to(draft.name)
    except FileExistsError:
        pass
    except OSError as error:
        raise TurnoutError(f"Cannot write the operator's key to {path}: {error}. Set TURNOUT_OPERATOR_KEY.") from None
    if not (key := path.read_text().strip()):
        raise TurnoutError(f"{path} should hold the operator's key, and is empty. Delete it to get a new key.")
    return key
