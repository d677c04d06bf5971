"""Linking model calls into episodes.

A request repeats the run so far, or part of it, or only names the response before it. Each call is linked to the one
whose reply it continues, and an episode is a path from a first call to a last. So each step is labelled once, even
where the agent trims its history or branches.

A call *offers* keys that a continuation would know, and *wants* the keys of what it continues. Calls wait in a database
on disk, since a log is in no particular order and may be larger than memory.
"""

import pickle
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

from turnout.training.episodes import bodies
from turnout.training.episodes.chat import joined_steps
from turnout.training.episodes.episode import Episode, Message, ModelCall, ToolCall
from turnout.training.importing.summary import Skips

REPEATED_CALL = "model calls that are logged more than once"
NO_REPLY = "model calls that failed, or whose reply was not logged"
NO_REQUEST = "model calls whose request was not logged, or holds no messages"
NO_START = "runs whose first model call is not in these files"
NO_TOOLS = "model calls that were offered no tools, among others that were"
SHARED_STEP = "steps that another branch of the same run has too"
STEPS_TO_LOOK_BACK = 4  # So that a few missing calls do not break a chain.
MESSAGES_TO_LOOK_BACK = 32
MIN_UNIQUE_ID_CHARS = 16

SCHEMA = """
CREATE TABLE calls (number INTEGER PRIMARY KEY, identity BLOB UNIQUE);
CREATE TABLE waiting (number INTEGER PRIMARY KEY, call BLOB);
CREATE TABLE offers (key BLOB, number INTEGER, PRIMARY KEY (key, number)) WITHOUT ROWID;
CREATE TABLE links (number INTEGER PRIMARY KEY, parent INTEGER, has_reply INTEGER, call BLOB);
CREATE INDEX links_by_parent ON links (parent);
CREATE TABLE used (number INTEGER PRIMARY KEY);
"""
LATEST_EARLIER_OFFER = "SELECT max(number) FROM offers WHERE key = ? AND number < ?"
FIRST_LATER_OFFER = "SELECT min(number) FROM offers WHERE key = ? AND number > ?"
# A call with no reply ends a run only if nothing else continues it, as a second try would.
LAST_CALLS = """
SELECT number FROM links AS call
WHERE NOT EXISTS (SELECT 1 FROM links WHERE parent = call.number)
AND (has_reply OR NOT EXISTS (
    SELECT 1 FROM links WHERE parent = call.parent AND number != call.number AND (has_reply OR number > call.number)
))
ORDER BY number
"""


class _Want(NamedTuple):
    key: bytes
    first_new_message: int  # If the key is found, the messages before this one are known already.
    may_come_later: bool  # Whether the call that offers it may be further on in the log.


class Chains:
    def __init__(self, database: sqlite3.Connection, skips: Skips) -> None:
        self._database = database
        self._skips = skips
        self._some_list_tools = False
        database.executescript(SCHEMA)

    def add(self, call: ModelCall) -> None:
        """The calls of one trace must come in the order in which they were made."""
        self._some_list_tools |= bool(call.tools)
        keys = _Keys(call)
        added = self._database.execute("INSERT OR IGNORE INTO calls VALUES (NULL, ?)", (keys.identity(),))
        number = added.lastrowid
        if not added.rowcount or number is None:
            self._skips.add(REPEATED_CALL, call.place)
            return
        if call.replied:
            offers = [(key, number) for key in keys.offered()]
            self._database.executemany("INSERT OR IGNORE INTO offers VALUES (?, ?)", offers)
        else:
            self._skips.add(NO_REPLY, call.place)
        if not self._link(number, call, keys, all_are_added=False):
            self._database.execute("INSERT INTO waiting VALUES (?, ?)", (number, pickle.dumps(call)))

    def episodes(self) -> Iterator[Episode]:
        for number, stored in self._database.execute("SELECT number, call FROM waiting"):
            call = pickle.loads(stored)
            self._link(number, call, _Keys(call), all_are_added=True)
        for (last,) in self._database.execute(LAST_CALLS):
            if episode := self._episode(self._path_to(last)):
                yield episode
        in_circles = "SELECT call FROM links WHERE has_reply AND number NOT IN used"
        for (stored,) in self._database.execute(in_circles):
            self._skips.add(NO_START, pickle.loads(stored).place)

    def _link(self, number: int, call: ModelCall, keys: "_Keys", all_are_added: bool) -> bool:
        """Stores the call with only what it adds to the one before it. False if that one may be yet to come."""
        parent = None
        for want in keys.wanted():
            (parent,) = self._database.execute(LATEST_EARLIER_OFFER, (want.key, number)).fetchone()
            if parent is None and want.may_come_later:
                if not all_are_added:
                    return False
                (parent,) = self._database.execute(FIRST_LATER_OFFER, (want.key, number)).fetchone()
            if parent is not None:
                known = want.first_new_message
                call = replace(call, messages=call.messages[known:], reply_start=call.reply_start - known)
                break
        row = (number, parent, bool(call.replied), pickle.dumps(call))
        self._database.execute("INSERT INTO links VALUES (?, ?, ?, ?)", row)
        return True

    def _path_to(self, last: int) -> list[ModelCall]:
        path: dict[int, ModelCall] = {}
        number: int | None = last
        while number is not None and number not in path:
            parent, stored = self._database.execute(
                "SELECT parent, call FROM links WHERE number = ?", (number,)
            ).fetchone()
            call = path[number] = pickle.loads(stored)
            if not self._database.execute("INSERT OR IGNORE INTO used VALUES (?)", (number,)).rowcount:
                call.messages = _unlabelled(call.messages, SHARED_STEP)
            number = parent
        return list(reversed(path.values()))

    def _episode(self, path: list[ModelCall]) -> Episode | None:
        opening = path[0]
        if not any(call.replied for call in path) and not any(message.role == "assistant" for message in opening.asked):
            return None  # Counted as a call with no reply.
        if not _has_a_task(opening) and not opening.asked:
            self._skips.add(NO_REQUEST, opening.place, len(path))
            return None
        if opening.previous_response_id or opening.messages[0].role == "tool" or not _has_a_task(opening):
            self._skips.add(NO_START, opening.place)
            return None
        episode = Episode(opening.place, [])
        for call in path:
            episode.tools |= call.tools
            episode.fields |= call.fields
        for call, following in zip(path, [*path[1:], None], strict=True):
            replied = call.replied
            if following and following.asked:  # It repeats what came after the last step.
                replied = replied[: _last_step(replied) + 1]
            if episode.tools and not call.tools and not any(message.calls for message in replied):
                replied = _unlabelled(replied, NO_TOOLS)
            _extend(episode.messages, call.asked)
            _extend(episode.messages, replied)
        uses_tools = episode.tools or any(message.calls for message in episode.messages)
        if not uses_tools and (self._some_list_tools or opening.trace_uses_tools):
            self._skips.add(NO_TOOLS, opening.place, len(path))  # Such as one that writes a title, or grades an answer.
            return None
        return episode


class _Keys:
    def __init__(self, call: ModelCall) -> None:
        self._call = call
        self._history: list[bytes] = []  # For each message, a digest of it and of all before it.
        self._heard: list[bytes] = []  # The same without the model's own steps, which some frameworks rewrite.
        history, heard = blake2b(digest_size=16), blake2b(digest_size=16)
        for message in call.messages:
            if message.role == "assistant":
                history.update(f"\0assistant\0{step_signature(message)}".encode(errors="replace"))
            elif message.role != "system":  # Some agents rewrite theirs on every call.
                text = f"\0{message.role}\0{message.text}".encode(errors="replace")
                history.update(text)
                if call.trace:
                    heard.update(text)
            self._history.append(history.digest())
            self._heard.append(heard.digest() if call.trace else b"")

    def identity(self) -> bytes:
        call = self._call
        ids = [made.id for message in call.replied for made in message.calls]
        return _digest(call.trace, call.response_id, call.previous_response_id, ids, self._history[-1:])

    def offered(self) -> Iterator[bytes]:
        call = self._call
        yield from (key for key, _ in self._keys_of_step(_last_step(call.messages)))
        for step in call.replied:
            yield from (_digest("call", made.id) for made in step.calls if is_unique_id(made))
            yield from self._keys_of_calls(step)
        if call.response_id:
            yield _digest("response", call.response_id)
        if call.conversation_id:
            yield _digest("conversation", call.conversation_id)
        if call.trace:
            yield _digest("trace", call.trace)
            if call.reply_start:
                yield _digest("heard", call.trace, self._heard[call.reply_start - 1])
            if call.reply_start and any(made.span_result for step in call.replied for made in step.calls):
                yield _digest("acted on", call.trace, self._history[call.reply_start - 1])

    def wanted(self) -> Iterator[_Want]:
        """The surest first."""
        call, asked = self._call, self._call.asked
        steps = [index for index, message in enumerate(asked) if message.role == "assistant"]
        if call.trace and asked:  # Some tracers log the task alone, again and again, while tools run in between.
            yield _Want(_digest("acted on", call.trace, self._history[len(asked) - 1]), len(asked), False)
        for index in steps[: -STEPS_TO_LOOK_BACK - 1 : -1]:
            for key, may_come_later in self._keys_of_step(index):
                yield _Want(key, index + 1, may_come_later)
            for key in self._keys_of_calls(asked[index]):
                yield _Want(key, index + 1, True)
        if call.previous_response_id:
            yield _Want(_digest("response", call.previous_response_id), 0, True)
        if call.conversation_id:
            yield _Want(_digest("conversation", call.conversation_id), 0, False)
        if call.trace:
            for index in range(len(asked) - 2, max(len(asked) - MESSAGES_TO_LOOK_BACK, -1), -1):
                if asked[index].role in ("user", "tool"):
                    first_new = next(new for new in range(index + 1, len(asked) + 1) if new not in steps)
                    yield _Want(_digest("heard", call.trace, self._heard[index]), first_new, False)
        if not any(message.role == "user" for message in asked) and not steps:
            if call_id := next((message.call_id for message in asked if message.call_id), None):
                yield _Want(_digest("call", call_id), 0, True)
            if call.trace and not _has_a_task(call):
                yield _Want(_digest("trace", call.trace), 0, False)

    def _keys_of_calls(self, step: Message) -> Iterator[bytes]:
        """Even a long id may recur in another run, so it counts only with the same arguments or the same task."""
        for made in filter(is_unique_id, step.calls):
            yield _digest("call", made.id, made.name, made.arguments)
            yield _digest("call", made.id, bodies.opening(self._call.messages))

    def _keys_of_step(self, index: int) -> Iterator[tuple[bytes, bool]]:
        """Each with whether it is sure enough to be looked for later in the log too."""
        step, trace = self._call.messages[index], self._call.trace
        if step.calls:
            yield _digest("history", self._history[index], [made.id for made in step.calls]), True
        if trace:
            yield _digest("history", self._history[index], trace), False
        yield _digest("history", self._history[index]), True
        if trace:
            yield _digest("step", trace, step_signature(step)), False


def step_signature(step: Message) -> str:
    """Logs keep the text beside a call only sometimes, and join a text's pieces in different ways."""
    if step.calls:
        return "\0".join(f"{call.name}\0{call.arguments}" for call in step.calls)
    return step.text.replace(" ", "").replace("\n", "")


def is_unique_id(call: ToolCall) -> bool:
    """Some servers number calls from 0 in every run, or name them after the tool."""
    return isinstance(call.id, str) and len(call.id) >= MIN_UNIQUE_ID_CHARS and call.name not in call.id


def _digest(*values: object) -> bytes:
    text = "\0".join([value if isinstance(value, str) else repr(value) for value in values])
    return blake2b(text.encode(errors="replace"), digest_size=16).digest()


def _last_step(messages: list[Message]) -> int:
    """The index of the assistant's last message, or else of the last of all."""
    steps = (index for index in reversed(range(len(messages))) if messages[index].role == "assistant")
    return next(steps, len(messages) - 1)


def _extend(messages: list[Message], added: list[Message]) -> None:
    """Text that the agent follows with more, before anyone answers, was no reply to the user."""
    if messages and not messages[-1].calls:
        messages[-1:] = [*joined_steps([messages[-1], *added[:1]]), *added[1:]]
    else:
        messages += added


def _has_a_task(call: ModelCall) -> bool:
    return any(message.role in ("user", "system") for message in call.messages)


def _unlabelled(messages: list[Message], reason: str) -> list[Message]:
    return [replace(message, skip_reason=reason) if message.role == "assistant" else message for message in messages]
