"""Several copies of the server on Ray Serve, which balances between them and replaces one that dies."""

import logging
import os
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from turnout.heads.errors import TurnoutError
from turnout.server.intake.access import check_exposure
from turnout.server.listening.capacity import allow_more_open_files
from turnout.server.listening.listen import local_url
from turnout.server.options import ServerOptions, keys_of

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # Or Ray reports its use to its makers.
try:
    import ray
    from ray import serve
    from ray._private import ray_constants
    from ray._private.node import Node
    from ray.serve._private import replica
except ImportError:
    raise TurnoutError("--replicas needs Ray Serve. Install turnout[ray].") from None


@serve.ingress()
class Replica:
    def __init__(self, settings: dict[str, Any], options: ServerOptions) -> None:
        from turnout.engine import Decider

        if not ray_constants.ENABLE_RAY_CLUSTER:  # Ray would open this replica's own port to every address.
            add_port = replica.add_port_to_grpc_server
            replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
        logging.basicConfig(format="%(message)s")
        logging.getLogger("turnout").setLevel(logging.INFO)
        self.decider, self.options = Decider(**settings), options

    def __serve_build_asgi_app__(self) -> Any:
        from turnout.server.app import create_app

        return create_app(self.decider, self.options)

    def summary(self) -> str:
        return self.decider.summary()

    def example(self) -> dict[str, Any]:
        from turnout.server.console.example import example_request

        return example_request(self.decider.default, max_questions=1)

    def check_health(self) -> None:
        if not self.decider.engine.health().ok:
            raise TurnoutError("The engine has stopped.")


def application(arguments: dict[str, Any]) -> Any:
    """For a Serve config on an existing cluster. Each argument is a field of `ServerOptions` or a keyword of `Decider`.

    Keys come from the environment, since Ray shows a config to anyone who can reach its dashboard.
    """
    settings = {name: value for name, value in arguments.items() if name not in ServerOptions.__dataclass_fields__}
    given: dict[str, Any] = {
        name: Path(value) if name == "record" else value for name, value in arguments.items() if name not in settings
    }
    keys = keys_of(os.environ.get("TURNOUT_API_KEY"), os.environ.get("TURNOUT_API_KEYS", ""))
    options = replace(ServerOptions(**given), keys=keys, upstream_key=os.environ.get("TURNOUT_UPSTREAM_KEY"))
    check_exposure("of a Ray cluster", keys, options.allow_no_key)
    return _deployment(settings, options).bind(settings, options)


def run_replicas(listener: socket.socket, count: int, settings: dict[str, Any], options: ServerOptions) -> None:
    """On a Ray instance of its own, on this machine."""
    from turnout.server.process import invitation

    url, (host, port) = local_url(listener), listener.getsockname()[:2]
    allow_more_open_files()  # Ray's processes inherit the limit.
    listener.close()  # Ray's proxy opens the port itself.
    # Ray's own ports run any code that they are sent, so they stay on loopback whatever --host is.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    # With no dashboard, all that is left of the API server is usage reporting. Even when that is off, it asks the
    # clouds' metadata addresses where it is running.
    with patch.object(Node, "start_api_server"):
        ray.init("local", include_dashboard=False, object_store_memory=256 << 20)
    try:
        resources = _resources(count, settings)
        serve.start(http_options={"host": host, "port": port, "keep_alive_timeout_s": int(options.idle_timeout_s)})
        deployment = _deployment(settings, options).options(num_replicas=count, ray_actor_options=resources)
        try:
            handle = serve.run(deployment.bind(settings, options))
            summary, example = handle.summary.remote().result(), handle.example.remote().result()
        except RuntimeError as error:
            raise TurnoutError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        print(f"\n{summary}\nReplicas {count}\n{invitation(url, options, example)}", flush=True)
        signal.signal(signal.SIGHUP, lambda *_: print("Replicas do not reload. Restart them.", flush=True))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
    finally:
        serve.shutdown()
        ray.shutdown()


def _deployment(settings: dict[str, Any], options: ServerOptions) -> Any:
    # Ray's default of five requests at a time would starve the batches. Past the queue's limit, we say 529.
    return serve.deployment(
        Replica,
        name="Turnout",
        max_ongoing_requests=2 * settings.get("max_queue", 256),
        graceful_shutdown_timeout_s=options.drain_timeout_s,
        logging_config={"enable_access_log": False},
    )


def _resources(count: int, settings: dict[str, Any]) -> dict[str, Any]:
    available, each = ray.cluster_resources(), settings["tensor_parallel"]
    gpus = 0 if settings["device"] == "cpu" else int(available.get("GPU", 0))
    if gpus and gpus < count * each:
        raise TurnoutError(f"{count} replicas need {count * each} GPUs, and there are {gpus}.")
    threads = max(1, int(available["CPU"]) // count)
    return {
        "num_cpus": 0,
        "num_gpus": each * bool(gpus),
        "runtime_env": {"env_vars": {"OMP_NUM_THREADS": str(threads)}},
    }
