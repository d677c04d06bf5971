"""Every use of Ray's private API. Ray has no public way to keep a local instance to itself, so these do it.

pyproject.toml pins Ray to one minor version, and tests/server/test_replicas.py fails if any of this moves.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ray._private import ray_constants
from ray._private.node import Node
from ray.serve._private import replica


def keep_ray_on_loopback() -> None:
    """Call it before Ray starts. Ray's own ports run any code that they are sent, whatever --host is."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # For the processes that Ray starts.
    ray_constants.ENABLE_RAY_CLUSTER = False  # For this one, which has read the variable already.


def keep_replica_on_loopback() -> None:
    """Call it in a replica. Even on an instance that is kept on loopback, its own port would open to every address."""
    if not ray_constants.ENABLE_RAY_CLUSTER:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


@contextmanager
def without_api_server() -> Iterator[None]:
    """Start Ray inside this. With no dashboard, all that is left of its API server is usage reporting.

    Even when that is switched off, it asks the clouds' metadata addresses where it is running.
    """
    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign, unused-ignore]
    try:
        yield
    finally:
        Node.start_api_server = start_api_server  # type: ignore[method-assign, unused-ignore]
