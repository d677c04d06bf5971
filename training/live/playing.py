"""Playing episodes side by side.

Each worker process holds one instance of the task, and is used for many episodes. A thread here drives each worker,
so a controller is plain code that runs in this process, and the threads' requests to a decider share its passes.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from tqdm import tqdm

from turnout.engine.machine.container import cpu_quota
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Request
from turnout.training.live.episodes import (
    Episode,
    Labels,
    RightLabels,
    StepRecord,
    checked_labels,
    checked_request,
    describe_broken,
    describe_seeds,
)
from turnout.training.live.options import PlayOptions
from turnout.training.live.processes import CLOSE_TIMEOUT_S, TaskBroke, TaskProcess
from turnout.training.live.stores import TeacherStore, code_digest, digest_of

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

BROKEN_IN_A_ROW = 20  # If the episodes of the first so many seeds all break, the rest are not tried.
MAX_DEFAULT_WORKERS = 8  # Each may hold a whole simulator.


@dataclass(frozen=True)
class Turn:
    """What a controller sees at one step."""

    seed: int
    number: int  # From 0.
    sent: dict[str, Any]  # The request as the task wrote it.
    request: Request
    key: str  # A digest of the request, which is the same for any order of its questions, options and fields.
    is_error: bool  # What the task's `info` said of the step before.
    ask_teacher: Callable[[], RightLabels]

    @property
    def key_in_order(self) -> str:
        """A digest in which order counts, as it does to a language model."""
        return digest_of(json.dumps(self.sent))


# It returns the answers to play, or None to stop the episode, and what to record of the step.
Controller = Callable[[Turn], tuple[Labels | None, StepRecord]]


@dataclass
class TeacherUse:
    """What this run has asked of the teacher."""

    calls: int = 0  # Including those that gave no answer.
    from_store: int = 0
    changed_attributes: set[str] = field(default_factory=set)
    unrepeatable_seeds: set[int] = field(default_factory=set)


class Playground:
    """A task's workers and its teacher's store. Close it, or use it in a `with`."""

    def __init__(self, task: str, options: PlayOptions) -> None:
        self.task, self.options = task, options
        file, _, self.task_name = task.rpartition(":")
        self.teacher_use = TeacherUse()
        self._lock = threading.Condition()  # Guards `teacher_use` and the three fields below.
        self._idle: list[TaskProcess] = []
        self._busy: set[TaskProcess] = set()
        self._is_closed = False
        self.is_known_to_work = False  # Whether any episode has been played to its end.
        self._has_logged_a_break = False
        workers = options.workers or min(cpu_quota() or os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
        self._threads = ThreadPoolExecutor(workers, "turnout-episode")
        self._store: TeacherStore | None = None
        try:
            self._open(Path(file))
        except BaseException:
            self.close()
            raise

    def _open(self, file: Path) -> None:
        first = self._new_process()
        try:
            attributes = first.start(self.task)
        finally:
            self._put_back(first)
        self.state_options: dict[str, Any] | None = attributes["state_options"]
        self.teacher_has_side_effects: bool | None = attributes["teacher_has_side_effects"]
        code = code_digest(file)
        self.identity = digest_of(self.task_name, code, attributes["teacher_version"])
        if self.teacher_has_side_effects:
            return
        path = self.options.teacher_store or file.with_suffix(".teacher.db")
        try:
            self._store = TeacherStore(path, self.task_name, attributes["teacher_version"] or code)
        except TurnoutError as error:
            raise TurnoutError(f"{error} It keeps the teacher's answers, and --teacher-store moves it.") from None
        if self._store.has_only_other_versions():
            log.warning(
                "The task's code or its teacher_version has changed, so the teacher is asked afresh. "
                "While a class keeps the same teacher_version, its answers are kept across edits."
            )

    def play(
        self, seeds: Sequence[int], controller_for: Callable[[int], Controller[StepRecord]], title: str
    ) -> Iterator[Episode[StepRecord]]:
        """One episode for each seed, in the order in which they end."""
        if not seeds:
            return
        broken: dict[int, str] = {}
        # No list of the futures is kept, so that an episode's memory is freed once the caller has done with it.
        ended = as_completed([self._threads.submit(self._play_one, seed, controller_for(seed)) for seed in seeds])
        for future in tqdm(ended, title, len(seeds), unit="episode", leave=False, mininterval=1):
            episode = future.result()
            self.is_known_to_work |= episode.error is None
            if episode.error and not self._has_logged_a_break:  # The report comes too late for a run that hangs.
                self._has_logged_a_break = True
                log.warning("\nSeed %d broke, and the run goes on: %s", episode.seed, episode.error.partition("\n")[0])
            if episode.error and not self.is_known_to_work and episode.seed in seeds[:BROKEN_IN_A_ROW]:
                broken[episode.seed] = episode.error
                if len(broken) == BROKEN_IN_A_ROW:
                    raise all_broke(broken)
            yield episode

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """On the episodes' threads, so that requests to a decider share its passes here too."""
        return self._threads.map(function, items)

    def teacher_notes(self) -> list[str]:
        """What the teacher cost, and any sign that its stored answers do not suit this task."""
        use = self.teacher_use
        if self._store is None:
            return [f"The teacher was called {use.calls:,} times. It has side effects, so no answer is stored."]
        lines = [f"The teacher was called {use.calls:,} times, and {use.from_store:,} answers came from its store."]
        if use.changed_attributes and self.teacher_has_side_effects is None:
            names = ", ".join(f"self.{name}" for name in sorted(use.changed_attributes))
            lines.append(
                f"Warning: teacher() changed {names}, and it is not called where its answer is stored. If step() or "
                "later answers depend on that change, set teacher_has_side_effects = True on the class. If they do "
                "not, set it to False."
            )
        if use.unrepeatable_seeds:
            lines.append(
                f"Warning: on {describe_seeds(sorted(use.unrepeatable_seeds), 5)}, the same answers led to another "
                "request than before, so the teacher was asked afresh from there. Let the seed decide all that is "
                "random in the task, and keep times out of the state."
            )
        return lines

    def close(self) -> None:
        """Calls that are in flight get a moment to end, so that their answers are stored and their tasks tidy up."""
        try:
            with self._lock:
                self._is_closed = True
                self._lock.wait_for(lambda: not self._busy, CLOSE_TIMEOUT_S)
        finally:  # Also after a second Ctrl-C.
            with self._lock:
                busy = list(self._busy)
            for process in busy:
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._idle:
            process.close()
        if self._store:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _play_one(self, seed: int, controller: Controller[StepRecord]) -> Episode[StepRecord]:
        episode: Episode[StepRecord] = Episode(seed)
        process = self._idle_process()
        is_new = process is None
        process = process or self._new_process()
        try:
            if is_new:
                process.start(self.task)
            self._take_steps(process, episode, controller)
        except TaskBroke as error:
            episode.ending = "unanswered" if episode.ending == "unanswered" else "broke"
            episode.error = str(error)
            process.close()  # The task may be in no state to play again, and the next seed must not suffer for it.
        finally:
            self._put_back(process)
        return episode

    def _take_steps(
        self, process: TaskProcess, episode: Episode[StepRecord], controller: Controller[StepRecord]
    ) -> None:
        moves, requests = digest_of(episode.seed), ""  # Digests of the episode so far. See `TeacherStore`.
        reply = process.call("reset", episode.seed)
        for number in range(self.options.max_steps):
            self._check_open()
            request = checked_request(reply["request"], "step" if number else "reset")
            key = digest_of(reply["request"])
            requests = digest_of(requests, key)
            ask_teacher = partial(self._ask_teacher, process, episode.seed, request, moves, requests)
            turn = Turn(episode.seed, number, reply["request"], request, key, reply["is_error"], ask_teacher)
            try:
                labels, record = controller(turn)
            except TaskBroke:
                episode.ending = "unanswered"
                raise
            episode.steps.append(record)
            if labels is None:
                episode.ending = "stopped"
                return
            moves = digest_of(moves, labels)
            reply = process.call("step", labels)
            episode.reward += reply["reward"]
            if "ending" in reply:
                episode.ending, episode.succeeded = reply["ending"], reply["succeeded"]
                return

    def _ask_teacher(self, process: TaskProcess, seed: int, request: Request, moves: str, requests: str) -> RightLabels:
        stored = self._store.get(moves, requests) if self._store else None
        with self._lock:
            if stored is not None:
                self.teacher_use.from_store += 1
                return stored
            self.teacher_use.calls += 1
        is_unrepeatable = self._store is not None and self._store.has_moves(moves)
        reply = process.call("teacher")
        right = checked_labels(reply["labels"], request)
        if self._store:
            self._store.put(moves, requests, right)
        with self._lock:
            self.teacher_use.changed_attributes.update(reply["changed"])
            if is_unrepeatable:
                self.teacher_use.unrepeatable_seeds.add(seed)
        return right

    def _check_open(self) -> None:
        if self._is_closed:
            raise TurnoutError("The run was stopped.")

    def _idle_process(self) -> TaskProcess | None:
        with self._lock:
            if self._is_closed or not self._idle:
                return None
            process = self._idle.pop()
            self._busy.add(process)
            return process

    def _new_process(self) -> TaskProcess:
        with self._lock:
            self._check_open()
            process = TaskProcess(self.options.timeout_s)
            self._busy.add(process)
            return process

    def _put_back(self, process: TaskProcess) -> None:
        with self._lock:
            self._busy.remove(process)
            if process.is_alive:
                self._idle.append(process)
            self._lock.notify_all()


def all_broke(errors: dict[int, str]) -> TurnoutError:
    return TurnoutError("\n".join([f"Every episode broke ({len(errors):,} tried):", *describe_broken(errors)]))


def checked_seeds(seeds: Sequence[int]) -> list[int]:
    """In order, and each once, since a seed that counted twice would overstate the evidence."""
    if not seeds:
        raise TurnoutError("There are no seeds. A range such as 0:300 leaves out its end.")
    return sorted(set(map(int, seeds)))
