"""Two replicas on Ray Serve, on loopback."""

import inspect
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import tiny
import yaml
from dialects import QUESTIONS, post
from running import banner, started, until
from typesafe_sdk import TypeSafeClient

from turnout.heads.errors import TurnoutError

pytestmark = pytest.mark.ray


def test_ray_still_has_the_private_names_that_keep_it_to_this_machine():
    from turnout.server import ray_internals

    node, constants, replica = ray_internals.Node, ray_internals.ray_constants, ray_internals.replica
    assert "ENABLE_RAY_CLUSTER = env_bool(\n    ENABLE_RAY_CLUSTERS_ENV_VAR" in inspect.getsource(constants)
    assert " = add_port_to_grpc_server(" in inspect.getsource(replica)
    assert "self.start_api_server(" in inspect.getsource(node.start_head_processes)
    original = node.start_api_server
    with ray_internals.without_api_server():
        assert node.start_api_server(None, include_dashboard=False, raise_on_failure=False) is None
    assert node.start_api_server is original


def test_replicas_answer_as_one_server_does_and_losing_one_loses_no_request(dense, decider):
    states = [tiny.words(50, n) for n in range(20)]
    expected = [decider.decide(state, QUESTIONS)["answers"]["sure"]["noul"] for state in states]
    options = ["--port", 0, "--replicas", 2, "--dtype", "float32", "--device", "cpu", "--api-key", "key"]
    with started("serve", dense, *options, env={"RAY_USAGE_STATS_ENABLED": "0"}) as process:
        try:
            url, stop, answered = banner(process)[1], threading.Event(), []
            threading.Thread(target=process.stdout.read, daemon=True).start()
            children = psutil.Process(process.pid).children(recursive=True)
            replicas = [child for child in children if "ServeReplica" in " ".join(child.cmdline())]
            assert len(replicas) == 2
            assert post(url, key="wrong").status_code == 401
            listening = [c for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
            assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}

            def keep_asking():
                client = TypeSafeClient(base_url=url, api_key="key")  # It retries, as it does by default.
                while not stop.is_set():
                    for state, noul in zip(states, expected, strict=True):
                        reply = client.system_one(state=state, questions=QUESTIONS)
                        assert reply.answers["sure"].noul == pytest.approx(noul, abs=1e-4)
                        answered.append(state)

            with ThreadPoolExecutor(8) as pool:
                callers = [pool.submit(keep_asking) for _ in range(8)]
                try:
                    until(lambda: len(answered) > 200 or any(caller.done() for caller in callers))
                    replicas[0].kill()
                    until(lambda: len(answered) > 600 or any(caller.done() for caller in callers))
                finally:
                    stop.set()
                assert [caller.result() for caller in callers] == [None] * 8
        finally:
            process.terminate()
            assert process.wait(120) == 0


def test_replicas_with_no_key_answer_only_to_loopback_names_and_a_stalled_body_does_not_hold_them(dense):
    with started("serve", dense, "--port", 0, "--replicas", 1, "--device", "cpu", "--drain-timeout", 2) as process:
        try:
            url = banner(process)[1]
            threading.Thread(target=process.stdout.read, daemon=True).start()
            stalled = socket.create_connection(("127.0.0.1", httpx.URL(url).port))
            stalled.sendall(b"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
            assert post(url).status_code == 200
            assert httpx.get(f"{url}/v1/stats", headers={"host": "a.example"}, trust_env=False).status_code == 403
        finally:
            process.terminate()
            assert process.wait(120) == 0
        stalled.close()


def test_the_example_config_builds_and_needs_a_key(monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    from turnout.server.replicas import application

    config = yaml.safe_load((Path(__file__).parents[2] / "examples/ray-serve.yaml").read_text())
    [app] = ServeDeploySchema.model_validate(config).applications
    with pytest.raises(TurnoutError, match="TURNOUT_API_KEY"):
        application(app.args)
    assert application(app.args | {"allow_no_key": True})._bound_deployment.init_args[1].allow_no_key
    monkeypatch.setenv("TURNOUT_API_KEY", "key")
    deployment = application(app.args | {"echo_model": True})._bound_deployment
    settings, options = deployment.init_args
    assert (deployment.name, settings, options.keys, options.echo_model) == (
        app.deployments[0].name,
        app.args,
        ("key",),
        True,
    )
