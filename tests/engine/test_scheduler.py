"""The batching policy, with no model behind it."""

from collections import deque

from turnout.engine.batching.cache import PrefixCache, last_block
from turnout.engine.batching.reads import PendingSegment
from turnout.engine.batching.scheduler import Job, Scheduler, Status
from turnout.engine.interface import Variant
from turnout.heads.segments import Segment, every_position


def job(token, length, adapter=None, reads=None):
    segment = Segment([token] * length, None, reads or [(length - 1, length)])
    return Job(Variant(adapter), deque([PendingSegment.of(segment, last_block(segment, {}))]))


def scheduler_with(*jobs, pages=100):
    scheduler = Scheduler(PrefixCache(pages, 0, recurrent=False), max_batch_tokens=64)
    scheduler.admit(list(jobs))
    return scheduler


def run_pass(scheduler, arrivals=()):
    """As the engine does. `arrivals` come while the pass runs."""
    scheduled = scheduler.schedule()
    scheduled.plan.build()
    scheduler.complete(scheduled)
    for each in scheduled.jobs:
        if each.status is Status.FINISHED:
            each.future.set_result(None)
    scheduler.admit(list(arrivals))
    return scheduled.jobs


def test_jobs_of_one_variant_share_a_pass_in_order_up_to_the_budget():
    first, other, second, too_much, small = job(1, 30), job(2, 5, "a"), job(3, 30), job(4, 30), job(5, 1)
    scheduler = scheduler_with(first, other, second, too_much, small)
    assert [run_pass(scheduler) for _ in range(3)] == [[first, second], [other], [too_much, small]]
    assert scheduler.schedule() is None


def test_a_long_job_is_preempted_after_each_pass_and_keeps_its_reservation_to_the_end():
    long, short = job(1, 150), job(2, 10)
    scheduler = scheduler_with(long)
    assert run_pass(scheduler, arrivals=[short]) == [long]
    assert scheduler.waiting == [short, long]
    assert scheduler.reservations == {long: 5}
    assert [run_pass(scheduler) for _ in range(3)] == [[short], [long], [long]]
    assert scheduler.schedule() is None
    assert not scheduler.reservations


def test_a_long_job_that_waits_for_room_is_passed_by_short_ones_only():
    holder, large, smaller, short = job(1, 200), job(2, 200), job(3, 90), job(4, 10)
    scheduler = scheduler_with(holder, large, smaller, short, pages=10)
    assert [run_pass(scheduler) for _ in range(3)] == [[holder], [short], [holder]]
    assert list(scheduler.reservations) == [holder]


def test_the_jobs_of_a_failed_pass_run_again_one_at_a_time():
    first, second = job(1, 10), job(2, 10)
    scheduler = scheduler_with(first, second)
    failed = scheduler.schedule()
    assert first.status is second.status is Status.RUNNING
    assert scheduler.schedule() is None
    scheduler.abandon(failed)
    assert [run_pass(scheduler) for _ in range(2)] == [[first], [second]]


def test_a_pass_has_outputs_only_for_the_positions_that_it_computes():
    scheduler, outputs = scheduler_with(job(1, 300, reads=every_position(100, 300))), []
    while scheduler.waiting:
        scheduled = scheduler.schedule()
        outputs.append(scheduled.plan.build().outputs)
        scheduler.complete(scheduled)
    assert outputs == [1, 28, 64, 64, 44]  # The first has none to read, and its one output shows that it is finite.
