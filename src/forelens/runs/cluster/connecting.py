"""Start Ray on this machine, or join a cluster."""

import logging
import os
import pkgutil
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import DEFAULT, patch
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from forelens.errors import RunError, SettingsError

CONNECT_SECONDS = 10


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Start Ray ("local") or join a cluster. A connection that the caller has made is kept."""
    if ray.is_initialized():
        yield
        return
    try:
        _connect(address)
        yield
    finally:
        ray.shutdown()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keep the Ray processes that are started here from contacting any other machine."""
    # Unless clusters are off, each process finds its address by connecting to a public DNS server.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, settings),
        _replaced("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports both off, this server would still be started, only
        # to ask the clouds' metadata addresses where it is. No option leaves it out.
        _replaced("ray._private.node.Node.start_api_server"),
    ):
        yield


def _replaced(name: str, value: object = DEFAULT) -> Any:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise SettingsError(
            f"Ray {ray.__version__} no longer has {name}, by which forelens keeps it from "
            "contacting other machines. Install forelens's [ray] extra, which pins a version that "
            "works, or call ray.init yourself first."
        ) from error
    return patch(name, value)


def _connect(address: str) -> None:
    # Declaring no TPUs spares the search for them, which asks a metadata address too.
    quiet: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
    local = quiet if address == "local" else {}
    try:
        if address not in ("local", "auto"):
            _knock(address)
        with (
            on_loopback(),
            # It would print a dead node's log among the results.
            patch("ray._private.worker.listen_error_messages", create=True),
            ExitStack() as afterwards,
        ):
            if threading.current_thread() is threading.main_thread():  # Ray sets its own handler.
                afterwards.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        if local:
            raise RunError(f"Can't start Ray: {last_line(error)} Do without --ray.") from error
        raise SettingsError(
            f"Can't join a Ray cluster at {address}: {last_line(error)} Run this on a node of the "
            "cluster, with the HOST:PORT that `ray start --head` printed, or use --ray local."
        ) from error


def _knock(address: str) -> None:
    """Fail at once on an address that Ray would try for minutes."""
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("that is not a host and a port")
    socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()


def last_line(error: Exception) -> str:
    """Ray's errors hold a whole traceback, and end with the cause."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") + "."
