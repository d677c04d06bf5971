"""Several copies of the server on Ray Serve, which balances between them and replaces one that dies."""

import logging
import os
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.server.intake.access import require_key
from turnout.server.listening.capacity import allow_more_open_files
from turnout.server.listening.listen import local_url
from turnout.server.options import ServerOptions, all_keys

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # Or Ray reports its use to its makers.
try:
    import ray
    from ray import serve
except ImportError:
    raise TurnoutError("--replicas needs Ray Serve. Install turnout[ray].") from None

from turnout.server import ray_internals


@serve.ingress()
class Replica:
    def __init__(self, settings: dict[str, Any], options: ServerOptions) -> None:
        from turnout.engine import Decider
        from turnout.server.process import rehearse

        ray_internals.keep_replica_on_loopback()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("turnout").setLevel(logging.INFO)
        self.decider, self.options = Decider(**settings), options
        rehearse(self.decider)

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
    option_names = {field.name for field in fields(ServerOptions)}
    settings = {name: value for name, value in arguments.items() if name not in option_names}
    given = {name: value for name, value in arguments.items() if name in option_names}
    if "record" in given:
        given["record"] = Path(given["record"])
    given["keys"] = all_keys(os.environ.get("TURNOUT_API_KEY"), os.environ.get("TURNOUT_API_KEYS", ""))
    given["operator_key"] = os.environ.get("TURNOUT_OPERATOR_KEY")
    given["upstream_key"] = os.environ.get("TURNOUT_UPSTREAM_KEY")
    options = ServerOptions(**given)
    require_key("a Ray cluster", options.keys, options.allow_no_key)
    return _deployment(settings, options).bind(settings, options)


def run_replicas(listener: socket.socket, count: int, settings: dict[str, Any], options: ServerOptions) -> None:
    """On a Ray instance of its own, on this machine."""
    from turnout.engine.models.weights import choose_device
    from turnout.server.process import invitation

    choose_device(settings["device"])  # It stops at a card that torch cannot use. Ray would settle for the CPU.
    url, (host, port) = local_url(listener), listener.getsockname()[:2]
    allow_more_open_files()  # Ray's processes inherit the limit.
    listener.close()  # Ray's proxy opens the port itself.
    ray_internals.keep_ray_on_loopback()
    with ray_internals.without_api_server():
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
    # Ray's default of five requests at a time would starve the batches. Twice the engine's queue lets
    # a replica see that it is overloaded, and reply 529.
    return serve.deployment(
        Replica,
        name="Turnout",
        max_ongoing_requests=2 * settings.get("max_queue", 256),
        graceful_shutdown_timeout_s=options.drain_timeout_s,
        logging_config={"enable_access_log": False},
    )


def _resources(count: int, settings: dict[str, Any]) -> dict[str, Any]:
    available, gpus_each = ray.cluster_resources(), settings["tensor_parallel"]
    gpus = 0 if settings["device"] == "cpu" else int(available.get("GPU", 0))
    if gpus and gpus < count * gpus_each:
        raise TurnoutError(f"{count} replicas need {count * gpus_each} GPUs, and there are {gpus}. Lower --replicas.")
    threads = max(1, int(available["CPU"]) // count)
    return {
        "num_cpus": 0,
        "num_gpus": gpus_each if gpus else 0,
        "runtime_env": {"env_vars": {"OMP_NUM_THREADS": str(threads)}},
    }
