"""The batching policy: which jobs share the next pass. It holds no tensors and no threads.

First come, first served, up to a budget of tokens, and no job waits for company. An image counts for its own tokens,
and for as many more as its time in the vision tower is worth. There are three exceptions:

- A job that needs more than one pass is *preempted* after each: it goes to the back of the queue.
- A segment that is longer than a pass is computed in parts, which live in the prefix cache meanwhile. Its job first
  *reserves* room there, and later jobs pass it by until there is some.
- The jobs of a pass that failed are *isolated*: each runs alone from then on, which shows whose fault it was.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from turnout.engine.batching.cache import Block, PrefixCache
from turnout.engine.batching.plan import Plan, ViewCost, no_view_cost
from turnout.engine.batching.reads import PendingSegment
from turnout.engine.interface import Variant

# A job with a reservation pins the recurrent states at its frontier and at its segments' ends, and needs one more
# to advance.
STATES_PER_RESERVATION = 5


class Status(Enum):
    WAITING = auto()  # For its first pass, or its next.
    RUNNING = auto()  # In a pass that has been scheduled, and has not yet ended.
    FINISHED = auto()  # All its segments are computed.


@dataclass(eq=False)
class Job:
    """The segments of one `submit` that still have to be computed, in order."""

    variant: Variant
    pending: deque[PendingSegment]
    future: Future[Any] = field(default_factory=Future)  # Once it is done, as by a cancel, the job is dropped.
    status: Status = Status.WAITING
    frontier: Block | None = None  # The last computed block on the way to its next segment.


J = TypeVar("J", bound=Job)


@dataclass(eq=False)
class ScheduledPass(Generic[J]):
    plan: Plan
    jobs: list[J] = field(default_factory=list)  # Each once. They all have the same variant.
    readers: list[J] = field(default_factory=list)  # The job that each of `plan.reads` belongs to.

    @property
    def variant(self) -> Variant:
        return self.jobs[0].variant

    def add(self, job: J, segment: PendingSegment, blocks: Sequence[Block]) -> None:
        self.plan.add(segment, blocks)
        self.readers.append(job)
        if job.status is not Status.RUNNING:
            job.status = Status.RUNNING
            self.jobs.append(job)


class Scheduler(Generic[J]):
    """Call `schedule` for a pass, and then `complete` or `abandon` with it. At most two may be running at once."""

    def __init__(self, cache: PrefixCache, max_batch_tokens: int, view_cost: ViewCost = no_view_cost) -> None:
        self.cache = cache
        self.view_cost = view_cost
        self.max_batch_tokens = max_batch_tokens
        self.queue: list[J] = []  # Every job, in the order of service. One that is running keeps its place.
        self.running: list[ScheduledPass[J]] = []
        self.reservations: dict[J, int] = {}  # The pages that are set aside for each job with a segment in parts.
        self.isolated: set[J] = set()
        self._overdue: J | None = None  # The job that led the last pass, if it needs another.

    @property
    def waiting(self) -> list[J]:
        return [job for job in self.queue if job.status is Status.WAITING]

    def admit(self, jobs: list[J]) -> None:
        """Call it before each `schedule`. Jobs that came during a long job's pass go ahead of its next one."""
        self.queue += jobs
        if self._overdue in self.queue:
            self.preempt(self._overdue)

    def preempt(self, job: J) -> None:
        """Send a job to the back of the queue. It keeps what it has computed, and its reservation."""
        self.queue.remove(job)
        self.queue.append(job)

    def schedule(self) -> ScheduledPass[J] | None:
        """The next pass, or None if no job can run now."""
        self._drop_answered_jobs()
        if self.running and self.reservations:
            return None  # The running pass may move a frontier, so it is not yet known which blocks to pin.
        self.cache.begin([job.frontier for job in self.queue if job in self.reservations and job.frontier])
        for other in self.running:
            other.plan.pin()
        scheduled = ScheduledPass[J](Plan(self.cache, self.view_cost))
        self._fill(scheduled)
        if not scheduled.jobs:
            return None
        self.running.append(scheduled)
        return scheduled

    def complete(self, scheduled: ScheduledPass[J]) -> None:
        """Record a pass that succeeded. The caller answers the jobs that are now `FINISHED`."""
        self.running.remove(scheduled)
        scheduled.plan.commit()
        for job, read in zip(scheduled.readers, scheduled.plan.reads, strict=True):
            read.pending.advance_to(read.reached)
            job.frontier = read.reached
            if read.is_final:
                job.pending.popleft()
                has_more_to_pin = job.pending and job in self.reservations
                job.frontier = _last_shared(read.reached, job.pending[0].last_block) if has_more_to_pin else None
        for job in scheduled.jobs:
            job.status = Status.WAITING if job.pending else Status.FINISHED
        leader = scheduled.jobs[0]
        self._overdue = leader if leader.pending else None

    def abandon(self, scheduled: ScheduledPass[J]) -> None:
        """Record a pass that failed. Its jobs will run again, each alone, unless the caller fails their futures."""
        self.running.remove(scheduled)
        scheduled.plan.abandon()
        self.isolated.update(scheduled.jobs)
        for job in scheduled.jobs:
            job.status = Status.WAITING

    def _drop_answered_jobs(self) -> None:
        self.queue = [job for job in self.queue if not job.future.done()]
        self.reservations = {job: pages for job, pages in self.reservations.items() if not job.future.done()}
        self.isolated = {job for job in self.isolated if not job.future.done()}

    def _fill(self, scheduled: ScheduledPass[J]) -> None:
        room_is_awaited = False  # Then later long jobs must not take the room that an earlier one waits for.
        for job in self.waiting:
            if scheduled.jobs and (job in self.isolated or job.variant != scheduled.variant):
                continue
            if self._will_be_cached_soon(scheduled.plan, job.pending[0]):
                return
            all_fit = self._add_whole_segments(scheduled, job)
            if all_fit and job not in self.isolated:
                continue
            if scheduled.jobs or self.running:
                return

            # The pass is empty, and this job's next segment is too long even for that.
            if job.pending[0].segment.two_way:
                self._add_over_budget(scheduled, job)
                return
            if job in self.reservations or (not room_is_awaited and self._reserve(job)):
                self._add_next_part(scheduled, job)
                return
            room_is_awaited = True

    def _will_be_cached_soon(self, plan: Plan, segment: PendingSegment) -> bool:
        """Whether a running pass computes the first block that the segment needs, so that waiting is cheaper."""
        return any(other.plan.computes(plan.missing(segment)[0]) for other in self.running)

    def _add_whole_segments(self, scheduled: ScheduledPass[J], job: J) -> bool:
        """Add the job's segments for as long as they fit the budget. Returns whether they all did."""
        plan = scheduled.plan
        for segment in job.pending:
            blocks = plan.missing(segment)
            if plan.work + plan.cost(blocks) > self.max_batch_tokens:
                return False
            scheduled.add(job, segment, blocks)
        return True

    def _add_over_budget(self, scheduled: ScheduledPass[J], job: J) -> None:
        """For a segment that attends both ways, whose early tokens cannot be computed without its late ones."""
        scheduled.add(job, job.pending[0], scheduled.plan.missing(job.pending[0]))

    def _add_next_part(self, scheduled: ScheduledPass[J], job: J) -> None:
        plan, segment = scheduled.plan, job.pending[0]
        scheduled.add(job, segment, plan.affordable(plan.missing(segment), self.max_batch_tokens))

    def _reserve(self, job: J) -> bool:
        """Set room aside for the job's longest segment, if there is some. Two that evicted each other would not end."""
        pages = max(segment.last_block.depth for segment in job.pending)
        if sum(self.reservations.values()) + pages > self.cache.pages.capacity:
            return False
        states = (len(self.reservations) + 1) * STATES_PER_RESERVATION
        if self.cache.recurrent and states > self.cache.states.capacity:
            return False
        self.reservations[job] = pages
        return True


def _last_shared(one: Block, other: Block) -> Block | None:
    """The last block that two lineages have in common."""
    keys = {block.key for block in other.lineage()}
    return next((block for block in one.lineage() if block.key in keys), None)
