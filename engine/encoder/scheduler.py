"""Which segments share an encoder's next pass. It holds no threads, and computes nothing.

First come, first served, up to a budget of tokens, and no job waits for company. As in the tree engine, a job that
needs another pass goes to the back of the queue, and the jobs of a pass that failed each run alone from then on.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from turnout.engine.bookkeeping import Submission
from turnout.engine.interface import Variant
from turnout.engine.results import ResultCache
from turnout.heads.segments import Segment


@dataclass(eq=False)
class Job:
    submission: Submission
    pending: list[Hashable]  # The result keys that no pass has taken. The next is last, and none is shorter.
    is_isolated: bool = False


@dataclass(eq=False)
class ScheduledPass:
    variant: Variant
    segments: dict[Hashable, Segment] = field(default_factory=dict)  # By result key. Each is computed once.
    keys_by_job: dict[Job, list[Hashable]] = field(default_factory=dict)  # Which of them each job waits for.
    tokens: int = 0

    @property
    def submissions(self) -> list[Submission]:
        return [job.submission for job in self.keys_by_job]


class Scheduler:
    """Call `schedule` for a pass, and then `complete` or `abandon` with it. Its jobs are out of the queue meanwhile."""

    def __init__(self, results: ResultCache, max_batch_tokens: int) -> None:
        self.queue: list[Job] = []
        self._results = results
        self._max_batch_tokens = max_batch_tokens
        self._preempted: list[Job] = []

    @property
    def has_work(self) -> bool:
        return bool(self.queue or self._preempted)

    def admit(self, submissions: list[Submission]) -> None:
        """Call it before each `schedule`. Jobs that came during a long job's pass go ahead of its next one."""
        for submission in submissions:
            # In order of length, so that each pass of a large job holds few different lengths.
            uncached = submission.uncached
            self.queue.append(Job(submission, sorted(uncached, key=lambda key: -len(uncached[key].tokens))))
        self.queue += self._preempted
        self._preempted = []

    def schedule(self) -> ScheduledPass | None:
        """The next pass, or None if no job waits. It has no segments if others' passes have since computed them all."""
        self.queue = [job for job in self.queue if not job.submission.future.done()]
        if not self.queue:
            return None
        leader = self.queue[0]
        scheduled = ScheduledPass(leader.submission.variant)
        for job in self.queue:
            if job is not leader and (job.is_isolated or job.submission.variant != scheduled.variant):
                continue
            all_fit = self._add(scheduled, job)
            if not all_fit or job.is_isolated:
                break
        self.queue = [job for job in self.queue if job not in scheduled.keys_by_job]
        return scheduled

    def complete(self, scheduled: ScheduledPass) -> list[Submission]:
        """Record a pass that succeeded, and return the jobs that need no other."""
        self._preempted += [job for job in scheduled.keys_by_job if job.pending]
        return [job.submission for job in scheduled.keys_by_job if not job.pending]

    def abandon(self, scheduled: ScheduledPass) -> None:
        """Record a pass that failed. Its jobs will run again, each alone, unless the caller fails their futures."""
        for job, keys in scheduled.keys_by_job.items():
            job.pending += reversed(keys)
            job.is_isolated = True
        self.queue[:0] = scheduled.keys_by_job

    def _add(self, scheduled: ScheduledPass, job: Job) -> bool:
        """Add the job's segments for as long as they fit the budget. Returns whether they all did."""
        taken = []
        while job.pending:
            key = job.pending[-1]
            if key in scheduled.segments:
                taken.append(key)
            elif (cached := self._results.get(key)) is not None:  # It was computed while this job waited.
                job.submission.vectors[key] = cached
            else:
                segment = job.submission.uncached[key]
                # A segment cannot be computed in parts, so one that is over the budget has a pass of its own.
                if scheduled.segments and scheduled.tokens + len(segment.tokens) > self._max_batch_tokens:
                    break
                scheduled.segments[key] = segment
                scheduled.tokens += len(segment.tokens)
                taken.append(key)
            job.pending.pop()
        if taken or not job.pending:
            scheduled.keys_by_job[job] = taken
        return not job.pending
