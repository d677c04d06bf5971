"""Callers that stall, flood or use another name, and a server that is told to stop. All over raw sockets."""

import gzip
import inspect
import itertools
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
from dialects import PATHS, body, post
from faults import paused
from running import banner, running_server, serving, started, until

from turnout.heads.segments import Segment
from turnout.server.listening import capacity, uvicorn_internals
from turnout.server.listening.uvicorn_internals import MAX_HEADER_BYTES

BODY = json.dumps(body(PATHS[0])).encode()
HEADERS = b"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(BODY)
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
NEW_LENGTHS = itertools.count(2)


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    """So that no test waits a whole second for an overdue connection to be noticed."""
    monkeypatch.setattr(uvicorn_internals, "TICKS_BETWEEN_CHECKS", 1)


def connect(url, sent=b""):
    caller = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30)
    caller.sendall(sent)
    return caller


def all_until_closed(caller):
    received = b""
    with caller, suppress(ConnectionResetError):
        while chunk := caller.recv(1 << 16):
            received += chunk
    return received


def held(decider):
    """Its engine is kept inside a pass, on tokens that no cache has seen."""
    return paused(decider.engine, Segment([9] * next(NEW_LENGTHS), None, [(0, 1)]))


def get(url, **headers):
    return httpx.get(url, headers=headers, trust_env=False, timeout=30)


def test_uvicorn_still_has_the_methods_and_fields_that_we_build_on(decider):
    overridden = {
        uvicorn_internals.HttpServer: "on_tick shutdown",
        uvicorn_internals.TimedConnection: "connection_made connection_lost data_received pause_writing "
        "on_message_begin on_headers_complete on_body on_response_complete",
    }
    for ours, names in overridden.items():
        for name in names.split():
            theirs = getattr(ours.__base__, name)
            assert inspect.signature(theirs).parameters.keys() == inspect.signature(vars(ours)[name]).parameters.keys()
    with running_server(decider) as (server, url), connect(url, HEADERS + BODY[:10]):
        until(lambda: any(each.owes_reply for each in list(server.connections.open)))
        [connection] = server.connections.open
        assert callable(server.handle_exit)
        assert (connection.cycle.more_body, connection.flow.write_paused, len(connection.pipeline)) == (True, False, 0)


def test_a_server_with_no_key_answers_only_to_loopback_names(decider):
    ours = ["localhost", "LocalHost:80", "localhost.:1", "app.localhost", "127.0.0.1:8000", "127.9.9.9", "[::1]:8000"]
    foreign = ["a.example", "localhost.a.example", "127.0.0.1.a.example:80", "localhost@a.example", "xlocalhost"]
    foreign += ["a.example:localhost", "a.example/.localhost", "0.0.0.0", "10.0.0.1", "[::2]", "[localhost]", ""]
    with serving(decider) as url, httpx.Client(base_url=url, trust_env=False) as client:
        for host, status in (dict.fromkeys(ours, 200) | dict.fromkeys(foreign, 403)).items():
            assert client.get("/v1/models", headers={"host": host}).status_code == status, host
        client.headers.update({"host": "a.example", "x-forwarded-host": "localhost"})
        for path in ("/", "/docs", "/openapi.json", "/health", "/metrics", "/v1/stats", "/no-such-route"):
            assert client.get(path).status_code == 403
        refusals = {path: client.post(path, json=body(path)) for path in [*PATHS, "/v1/feedback"]}
        assert all(reply.status_code == 403 and "--allow-no-key" in reply.text for reply in refusals.values())
        assert refusals["/v1/decisions"].json()["error"]["code"] == "permission_error"
        # Load balancers' checks often name no host. A browser always names one.
        assert all_until_closed(connect(url, b"GET /health HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("key", "allowed"), [("key", False), (None, True)])
def test_a_key_or_allow_no_key_lets_any_name_in(decider, key, allowed):
    with serving(decider, key, allow_no_key=allowed) as url:
        assert get(f"{url}/v1/models", host="a.example", authorization="Bearer key").status_code == 200


def test_every_wait_for_a_caller_ends(decider):
    chunked = b"POST /v1/decisions HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n"
    first_reply_by_sent = {
        b"": b"",
        b"\r\n": b"",
        HEADERS[:30]: b"HTTP/1.1 408",
        HEADERS: b"HTTP/1.1 408",
        HEADERS + BODY[:-1]: b"HTTP/1.1 408",
        HEADERS.replace(b"systemone", b"feedback"): b"HTTP/1.1 408",
        chunked: b"HTTP/1.1 408",
        HEALTH: b"HTTP/1.1 200",
        HEALTH + HEADERS[:30]: b"HTTP/1.1 200",
        HEADERS + BODY + HEADERS: b"HTTP/1.1 200",
        HEADERS.replace(b"systemone", b"nowhere"): b"HTTP/1.1 404",  # Answered, with its body still to come.
    }
    with serving(decider, read_timeout_s=0.3, idle_timeout_s=0.3) as url:
        callers = {sent: connect(url, sent) for sent in first_reply_by_sent}
        assert {sent: all_until_closed(caller)[:12] for sent, caller in callers.items()} == first_reply_by_sent


@pytest.mark.parametrize("start", [HEADERS[:-2] + b"x-long: ", HEADERS.replace(b"length: ", b"length: 99")])
def test_a_trickle_does_not_keep_a_connection(decider, start):
    with serving(decider, read_timeout_s=0.3) as url, connect(url, start) as caller, pytest.raises(ConnectionError):
        for _ in range(1000):
            caller.sendall(b"1")
            time.sleep(0.03)


def test_a_caller_who_never_reads_is_dropped(decider):
    wordy = json.dumps(body(PATHS[0]) | {"questions": {"n" * 7_000_000: {"type": "noul", "instructions": "x"}}})
    sent = HEADERS.replace(b"%d" % len(BODY), b"%d" % len(wordy)) + wordy.encode()
    with running_server(decider, idle_timeout_s=0.3) as (server, url), connect(url, sent) as caller:
        assert caller.recv(12) == b"HTTP/1.1 200"
        until(lambda: not server.server_state.connections)
        assert len(all_until_closed(caller)) < 7_000_000


def test_a_steady_upload_and_a_slow_answer_outlast_the_timeouts(decider):
    def slowly():
        for _ in range(8):
            yield b" " * 2048
            time.sleep(0.2)
        yield json.dumps(body(PATHS[0], "a slow answer")).encode()

    with serving(decider, read_timeout_s=1, idle_timeout_s=0.1) as url, ThreadPoolExecutor() as pool:
        with held(decider):
            reply = pool.submit(httpx.post, url + PATHS[0], content=slowly(), trust_env=False, timeout=60)
            until(lambda: decider.engine.statistics().unanswered == 2 or reply.done())
            assert all_until_closed(connect(url)) == b""  # So the timeouts have passed once more.
        assert reply.result().status_code == 200


def test_endless_headers_are_refused(decider):
    with serving(decider) as url:
        assert get(f"{url}/health", cookie="x" * (MAX_HEADER_BYTES - 1000)).status_code == 200
        endless = (HEADERS[:-2] + b"cookie: ").ljust(MAX_HEADER_BYTES + 1, b"x")
        assert all_until_closed(connect(url, endless)).startswith(b"HTTP/1.1 431")


def test_large_uploads_share_a_budget_that_small_requests_do_not_need(decider, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_HELD_BYTES", 300_000)
    large = b" " * 200_000 + BODY

    def status(url):
        return httpx.post(url + PATHS[0], content=large, trust_env=False).status_code

    with serving(decider) as url:
        with connect(url, HEADERS.replace(b"length: ", b"length: 999") + b" " * 299_990):
            get(f"{url}/health")
            until(lambda: status(url) == 529)
            assert post(url).status_code == 200
        until(lambda: status(url) == 200)


def test_a_compressed_body_counts_at_its_full_size(decider, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_HELD_BYTES", 1_000_000)
    with serving(decider) as url, httpx.Client(headers={"content-encoding": "gzip"}, trust_env=False) as client:
        for padding, status in ((900_000, 200), (1_100_000, 529), (900_000, 200)):
            assert client.post(url + PATHS[0], content=gzip.compress(b" " * padding + BODY)).status_code == status


def test_connections_that_are_being_answered_leave_room_for_health(decider, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_OPEN_FILES", 16)  # 12 connections, of which 9 may be requests.
    with serving(decider) as url, ThreadPoolExecutor(9) as pool, ExitStack() as silent:
        with held(decider):
            replies = [pool.submit(post, url, state=f"room {n}") for n in range(9)]
            until(lambda: decider.engine.statistics().unanswered == 10)
            for _ in range(30):
                silent.enter_context(connect(url))
            assert get(f"{url}/health").status_code == 200
            assert post(url).status_code == 529
        assert [reply.result().status_code for reply in replies] == [200] * 9


def test_running_out_of_files_for_any_reason_is_logged_and_makes_room(decider, caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with running_server(decider) as (server, url), connect(url) as silent:
        until(lambda: server.connections.open)
        lowest_free = os.dup(silent.fileno())
        os.close(lowest_free)
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
        try:
            assert silent.recv(1) == b""
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "No file is left to open" in caplog.text


def test_a_drain_finishes_uploads_and_answers(decider):
    with running_server(decider) as (server, url), ThreadPoolExecutor() as pool:
        uploading = connect(url, HEADERS + BODY[:10])
        with held(decider):
            queued = pool.submit(post, url, state="in the queue")
            until(lambda: decider.engine.statistics().unanswered == 2)
            server.should_exit = True
            until(lambda: not server.servers[0].is_serving())
            uploading.sendall(BODY[10:])
        assert all_until_closed(uploading).startswith(b"HTTP/1.1 200")
        assert queued.result().status_code == 200


def test_a_drain_refuses_what_is_left_when_its_time_is_up(decider, caplog):
    with held(decider), running_server(decider, drain_timeout_s=0.2) as (server, url), ThreadPoolExecutor() as pool:
        stuck = pool.submit(post, url, state="never answered")
        until(lambda: decider.engine.statistics().unanswered == 2)
        server.should_exit = True
        assert (stuck.result().status_code, "stopping" in stuck.result().text) == (503, True)
    assert "refused with 503: 1." in caplog.text


def test_a_flood_of_stalled_callers_stops_neither_health_nor_sigterm(dense):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))

    options = ["--port", 0, "--allow-no-key"]
    with started("serve", dense, *options, stderr=subprocess.PIPE, preexec_fn=few_files) as process:
        url = banner(process)[1]
        with ExitStack() as stalled:
            for number in range(300):
                stalled.enter_context(connect(url, [b"", HEADERS[:30], HEADERS + BODY[:10]][number % 3]))
            assert get(f"{url}/health", host="a.example").status_code == post(url).status_code == 200
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=60)[1]
    assert process.returncode == 0
    assert "192 connections are open" in log
    assert "Traceback" not in log and "--drain-timeout" not in log


SERVE_AND_HANG = """
import sys, threading
from turnout.server import options, process
from turnout.server.listening import listen

process.CLOSING_S = 0.5
threading.Thread(target=threading.Event().wait).start()  # An exit waits for it, as for an engine whose pass hangs.
process.run(listen.bind("127.0.0.1", 0), {"model": sys.argv[1]}, options.ServerOptions(drain_timeout_s=0.5))
"""


def test_a_thread_that_hangs_does_not_keep_the_process_after_sigterm(dense):
    command = [sys.executable, "-c", SERVE_AND_HANG, dense]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert post(banner(process)[1]).status_code == 200
            process.terminate()
            log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, "most recent call first" in log) == (1, True)
