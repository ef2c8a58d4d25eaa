"""Starts Ray on loopback, or joins the user's cluster. Other modules import Ray only inside a session."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import cls_core
from cls_core.runtime.errors import InputError, first_line
from tune.planning.resources import Node

_CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_CONNECT_SECONDS = 5
# These name places on the driver's disk.
_LOCAL_HF_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN_PATH", "HF_XET_CACHE")


def cluster_address(address: str | None) -> str | None:
    """None means a Ray of our own."""
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def is_ray_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def offline_ray(loopback: bool) -> Iterator[None]:
    """Left alone, Ray listens on the outside address, and its API server queries cloud metadata services.

    That server has no switch, so this replaces a private method; pyproject.toml bounds Ray's version for it.
    """
    with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", **({_CLUSTER_SWITCH: "0"} if loopback else {})):
        from ray._private import node, ray_constants

        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None))
            # Ray reads the switch once, on import, which may have come before this session.
            networked = os.environ.get(_CLUSTER_SWITCH, "1") not in ("0", "false")
            patches.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", networked))
            yield


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` installs a handler of its own, which exits without a word."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise InputError(
            f"--address {address}: give the head node as HOST:PORT (usually port 6379), or auto. "
            "From outside the cluster, use `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"No Ray cluster answers at {address} ({error}). Check --address and RAY_ADDRESS.") from None


def _join(address: str) -> None:
    import ray

    if address != "auto":
        _check_reachable(address)
    variables = {k: v for k, v in os.environ.items() if k.startswith("HF_") and k not in _LOCAL_HF_VARIABLES}
    packages = [str(Path(cls_core.__file__).parent), str(Path(__file__).parents[1])]
    try:
        ray.init(
            address=address,
            runtime_env={"env_vars": variables, "py_modules": packages, "excludes": ["__pycache__"]},
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Could not join the Ray cluster at {address} ({first_line(error)}). Run the search on one of its "
            "nodes, with the same Ray and Python versions and its authentication token."
        ) from None


@contextmanager
def ray_session(address: str | None) -> Iterator[bool]:
    """Yields whether the workers share this machine's files. A Ray that the caller started is used as it is."""
    if is_ray_running():
        yield False
        return
    with offline_ray(loopback=address is None):
        import ray

        try:
            with _keeping_sigterm():
                if address is None:
                    ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
                else:
                    _join(address)
            yield address is None
        finally:
            ray.shutdown()


def live_nodes() -> list[Node]:
    import ray

    return [
        Node(node["NodeManagerAddress"], node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    ]
