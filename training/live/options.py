"""How episodes are played, in a rollout and in a trial alike."""

from dataclasses import dataclass
from pathlib import Path

from turnout.heads.errors import TurnoutError

DEFAULT_MAX_LOSS = 0.03


@dataclass(frozen=True, kw_only=True)
class PlayOptions:
    workers: int | None = None  # None is one for each core, up to 8.
    timeout_s: float = 120.0  # For one call of the task.
    max_steps: int = 200
    teacher_store: Path | None = None  # None is NAME.teacher.db, beside the task's NAME.py.

    def __post_init__(self) -> None:
        if min(self.timeout_s, self.max_steps, 1 if self.workers is None else self.workers) <= 0:
            raise TurnoutError("--workers, --timeout and --max-steps must be above 0.")
