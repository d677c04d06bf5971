"""An engine is alive while its passes finish, and no request is left waiting on one that is not."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tiny
import torch
from faults import paused, poison_with_nan
from running import serving, until

from turnout.engine import Decider, pass_loop
from turnout.engine.interface import Health, Variant
from turnout.engine.machine.threads import in_passing_thread
from turnout.engine.tree.cpu import runner as cpu_runner
from turnout.heads.errors import NotFinite, TurnoutError
from turnout.heads.segments import Segment

QUESTIONS = {"late": {"type": "noul", "instructions": "Is it late?"}}
SETTINGS = {"device": "cpu", "dtype": "float32", "max_batch_tokens": 256, "cache_gib": 0.05}


@pytest.fixture(autouse=True)
def two_threads_and_quick_polls(monkeypatch):
    monkeypatch.setattr(pass_loop, "POLL_S", 0.01)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def submit(engine, token, count=200):
    return engine.submit(Variant(), [Segment([token] * count, None, [(count - 1, count)])], lambda vectors: vectors[0])


def submit_pair(engine):
    """Two jobs that run side by side."""
    with paused(engine):
        return [submit(engine, token) for token in (1, 2)]


def test_a_reload_while_the_cores_are_halved_keeps_them_all(tmp_path):
    folder = tiny.save(tmp_path, "dense")
    with Decider(folder, **SETTINGS) as decider:
        expected = [future.result(60) for future in submit_pair(decider.engine)]
        old = decider.engine
        os.utime(folder / "config.json")
        torch.set_num_threads(1)  # As a pair of passes does, for every thread that starts meanwhile.
        in_passing_thread(decider.reload)
        assert decider.engine is not old
        counts = []
        decider.engine.backbone.decoder.register_forward_pre_hook(lambda *_: counts.append(torch.get_num_threads()))
        torch.testing.assert_close([future.result(60) for future in submit_pair(decider.engine)], expected)
        assert counts == [2, 1, 1]


def test_a_deciders_statistics_carry_on_across_reloads(tmp_path):
    folder = tiny.save(tmp_path, "dense")
    with Decider(folder, **SETTINGS) as decider:
        warm_up = decider.statistics()
        decider.decide(tiny.words(50), QUESTIONS)
        before = decider.statistics()
        assert before.tokens > warm_up.tokens
        decider.reload()  # The same engine, which finds the warm-up in its cache.
        assert (decider.statistics().tokens, decider.statistics().cached_results) == (before.tokens, 1)
        os.utime(folder / "config.json")
        decider.reload()
        after = decider.statistics()
        assert decider.engine.statistics().tokens == warm_up.tokens
        assert after.tokens == before.tokens + warm_up.tokens
        assert after.passes == sum(after.pass_tokens.counts) == 3


def test_reloads_under_load_lose_no_request(tmp_path):
    folder, stop = tiny.save(tmp_path, "dense"), threading.Event()
    with Decider(folder, **SETTINGS) as decider, ThreadPoolExecutor(6) as pool:

        def keep_asking(client):
            asked = 0
            while not stop.is_set():
                assert (
                    0 < decider.decide(tiny.words(130, f"{client} {asked}"), QUESTIONS)["answers"]["late"]["noul"] < 1
                )
                asked += 1
            return asked

        clients = [pool.submit(keep_asking, client) for client in range(6)]
        try:
            for _ in range(3):
                os.utime(folder / "config.json")
                in_passing_thread(decider.reload)
                assert decider.engine.health().ok
                assert decider.engine.runner.threads == 2
        finally:
            stop.set()
        assert all(client.result(60) for client in clients)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_jobs_of_a_helper_thread_that_dies_are_run_again(dense, monkeypatch):
    use_threads, deaths = cpu_runner.use_threads, []

    def die_in_the_helper(count):
        if threading.current_thread().name == "turnout-helper":
            deaths.append(count)
            raise RuntimeError("The helper dies.")
        use_threads(count)

    monkeypatch.setattr(cpu_runner, "use_threads", die_in_the_helper)
    with Decider(dense, **SETTINGS) as decider, torch.no_grad():
        for token, future in enumerate(submit_pair(decider.engine), 1):
            expected = tiny.plain_hidden(tiny.stock(dense), [token] * 200)[-1:]
            torch.testing.assert_close(future.result(60), expected, atol=3e-4, rtol=0)
        assert deaths
        assert decider.engine.health().ok


def test_an_engine_whose_thread_dies_fails_what_waits_and_is_replaced_by_a_reload(dense):
    with Decider(dense, **SETTINGS) as decider:
        engine = decider.engine
        with paused(engine):
            futures = [submit(engine, token) for token in (1, 2, 3)]
            engine._scheduler.admit = None  # The thread dies holding jobs that are in no queue.
        for future in futures:
            with pytest.raises(TurnoutError, match="stopped"):
                future.result(60)
        assert engine.health() is Health.STOPPED
        with pytest.raises(TurnoutError, match="stopped"):
            decider.decide("late", QUESTIONS)
        decider.reload()
        assert decider.engine.health().ok
        assert decider.decide("late", QUESTIONS)["answers"]


def test_health_fails_while_a_pass_is_stuck_and_never_while_idle(dense):
    with Decider(dense, **SETTINGS) as decider, serving(decider) as url:
        engine = decider.engine
        engine._watchdog.patience_s = 0
        until(lambda: engine.health().ok)
        with paused(engine) as stuck:
            stuck.cancel()  # A caller that gives up does not make the engine well.
            assert engine.health() is Health.STUCK
            assert httpx.get(f"{url}/health", trust_env=False).status_code == 503
        until(lambda: httpx.get(f"{url}/health", trust_env=False).status_code == 200)


@pytest.mark.parametrize("action", ["close", "reload"])
def test_a_stuck_pass_holds_up_neither_a_close_nor_a_reload(dense, action):
    with Decider(dense, **SETTINGS) as decider:
        engine = decider.engine
        with paused(engine) as stuck:
            waiting = submit(engine, 1)
            engine._watchdog.patience_s = 0
            getattr(decider, action)()
            assert all(isinstance(future.exception(0), TurnoutError) for future in (stuck, waiting))
        assert decider.engine.health().ok == (action == "reload")


def test_a_device_on_which_every_pass_fails_is_unhealthy_until_it_recovers(dense):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with Decider(dense, **SETTINGS) as decider:
        engine = decider.engine
        with engine.backbone.decoder.register_forward_pre_hook(fail):
            assert isinstance(submit(engine, 1).exception(60), RuntimeError)
            until(lambda: engine.health() is Health.FAILING)
        until(lambda: engine.health().ok)  # With no request, since a balancer sends none to an unhealthy server.


def test_requests_that_fail_by_their_own_fault_leave_it_healthy(dense):
    with Decider(dense, **SETTINGS) as decider:
        engine = decider.engine
        with engine.backbone.model.get_input_embeddings().register_forward_hook(poison_with_nan(9)):
            for _ in range(5):
                assert isinstance(submit(engine, 9).exception(60), NotFinite)
                assert engine.health().ok
