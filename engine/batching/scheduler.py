"""The batching policy: which jobs share the next pass. It holds no tensors and no threads."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from turnout.engine.batching.cache import Block, PrefixCache
from turnout.engine.batching.plan import Plan, Target
from turnout.engine.interface import Variant

# A held job pins the states at its frontier and its segments' ends, and needs one more to advance.
STATES_PER_HELD_JOB = 5


@dataclass(eq=False)
class Job:
    variant: Variant
    targets: deque[Target]
    future: Future[Any] = field(default_factory=Future)
    alone: bool = False  # Set once it was in a pass that failed, to find out whose fault that was.
    frontier: Block | None = None  # The last computed block on the way to its next target.
    reserved_pages: int = 0  # Non-zero once a target of its was cut, which makes it a held job.


J = TypeVar("J", bound=Job)


class Scheduler(Generic[J]):
    """First come, first served, except that a job longer than a pass goes to the back after each one."""

    def __init__(self, cache: PrefixCache, max_batch_tokens: int) -> None:
        self.cache = cache
        self.max_batch_tokens = max_batch_tokens
        self.queue: list[J] = []
        self._cut_short: J | None = None

    def admit(self, jobs: list[J]) -> None:
        """Jobs that came during a long job's pass go ahead of its next one."""
        self.queue += jobs
        if self._cut_short in self.queue:
            self.queue.remove(self._cut_short)
            self.queue.append(self._cut_short)

    def next_pass(self, running: tuple[Plan, list[J]] | None = None) -> tuple[Plan, list[J]]:
        """Returns the plan, and the job that owns each of its `reads`.

        Beside a pass that is still `running`, it takes only other jobs, and cuts none.
        """
        self.queue = [job for job in self.queue if not job.future.done()]
        plan, owners, busy = Plan(self.cache), list[J](), set(running[1] if running else ())
        if running and any(job.reserved_pages for job in self.queue):
            return plan, owners
        self.cache.begin([job.frontier for job in self.queue if job.reserved_pages and job.frontier])
        if running:
            running[0].hold()
        may_reserve = True
        for job in (job for job in self.queue if job not in busy):
            if owners and (job.alone or job.variant != owners[0].variant):
                continue
            if running and running[0].computes(plan.missing(job.targets[0])[0]):
                break  # That block is about to be in the cache.
            whole = self._add_whole_targets(plan, job)
            owners += [job] * whole
            if not owners and running:
                break
            if not owners and job.targets[0].segment.two_way:  # It cannot be cut, so the pass goes over its budget.
                plan.add(job.targets[0], plan.missing(job.targets[0]))
                return plan, [job]
            if not owners:
                if not (job.reserved_pages or (may_reserve and self._reserve(job))):
                    may_reserve = False  # Later long jobs must not take the room that this one waits for.
                    continue
                self._add_part(plan, job.targets[0])
                return plan, [job]
            if job.alone or whole < len(job.targets):
                break
        return plan, owners

    def advance(self, plan: Plan, owners: list[J]) -> None:
        """Record a pass that succeeded."""
        plan.commit()
        for job, (target, reached) in zip(owners, plan.reads, strict=True):
            target.unread = max(target.unread, reached.end)
            job.frontier = reached
            if reached is target.block:
                job.targets.popleft()
                job.frontier = _shared(reached, job.targets[0].block) if job.reserved_pages and job.targets else None
        self._cut_short = owners[0] if owners[0].targets else None

    def _add_whole_targets(self, plan: Plan, job: J) -> int:
        for count, target in enumerate(job.targets):
            chain = plan.missing(target)
            if plan.tokens + plan.cost(chain) > self.max_batch_tokens:
                return count
            plan.add(target, chain)
        return len(job.targets)

    def _add_part(self, plan: Plan, target: Target) -> None:
        chain = plan.missing(target)
        plan.add(target, [block for block in chain if block.end - chain[0].start <= self.max_batch_tokens])

    def _reserve(self, job: J) -> bool:
        """A cut target lives in the cache between passes. Two that evicted each other would never end."""
        held = [other.reserved_pages for other in self.queue if other.reserved_pages]
        pages = max(target.block.depth for target in job.targets)
        if sum(held) + pages > self.cache.pages.capacity:
            return False
        if self.cache.recurrent and (len(held) + 1) * STATES_PER_HELD_JOB > self.cache.states.capacity:
            return False
        job.reserved_pages = pages
        return True


def _shared(one: Block, other: Block) -> Block | None:
    """The last block that two lineages have in common."""
    keys = {block.key for block in other.lineage()}
    return next((block for block in one.lineage() if block.key in keys), None)
