"""Runs a stage's tasks in this process, or on Ray. Only this process writes files."""

import logging
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from hvd.base.errors import HVDError, first_line
from hvd_train.common.config import RayConfig

Task = TypeVar("Task")
Done = TypeVar("Done")
MakeWorker = Callable[[], Callable[[Task], Done]]

_RETRIES = 3  # of a task whose worker died


def run_tasks(
    make_worker: MakeWorker[Task, Done], tasks: Iterable[Task], ray: RayConfig | None, gpu: bool
) -> Iterator[Done]:
    """Results come as they finish. With `gpu`, each worker takes one, if the cluster has any."""
    if ray is None:
        yield from map(make_worker(), tasks)
        return
    with _cluster(ray) as library:
        try:
            yield from _run_on_actors(library, _start_actors(library, make_worker, ray, gpu), tasks)
        except library.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), HVDError):
                raise cause from None
            raise HVDError(
                f"A Ray worker keeps failing ({first_line(cause or error)}); "
                "check its memory and its installation, then run again to go on."
            ) from error


def is_extra_process() -> bool:
    """Lightning's distributed strategies start the whole command again for each further device."""
    return any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))


class _Worker:
    def __init__(self, make_worker: MakeWorker[Any, Any]) -> None:
        self._make_worker = make_worker
        self._work: Callable[[Any], Any] | None = None

    def run(self, task: Any) -> Any:
        self._work = self._work or self._make_worker()
        return self._work(task)


def _start_actors(
    ray: Any, make_worker: MakeWorker[Any, Any], config: RayConfig, gpu: bool
) -> list[Any]:
    resources = ray.cluster_resources()
    cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0)) if gpu else 0
    slots = gpus or cpus
    if not slots:
        raise HVDError("The Ray cluster has no processors to offer; start a worker node.")
    count = min(config.workers or slots, slots)
    actor = ray.remote(
        # An actor must fit one node, and a cluster's nodes may differ.
        num_cpus=1 if config.address else max(1, cpus // count),
        num_gpus=1 if gpus else 0,
        max_restarts=-1,
        max_task_retries=_RETRIES,
    )(_Worker)
    return [actor.remote(make_worker) for _ in range(count)]


def _run_on_actors(ray: Any, actors: list[Any], tasks: Iterable[Any]) -> Iterator[Any]:
    pool = ray.util.ActorPool(actors)
    for task in tasks:
        # One task per actor at a time keeps both tasks and results out of memory.
        if not pool.has_free():
            yield pool.get_next_unordered()
        pool.submit(lambda actor, value: actor.run.remote(value), task)
    while pool.has_next():
        yield pool.get_next_unordered()


@contextmanager
def _cluster(config: RayConfig) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if config.address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this means loopback
    try:
        import ray
        from ray._private.node import Node
    except ImportError as error:
        raise HVDError(
            "The config asks for Ray; install it with `pip install '.[ray]'`."
        ) from error
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if config.address is None:
        options |= {"include_dashboard": False, "num_cpus": max(config.workers or 1, _cores())}
    # Even with the dashboard and usage statistics off, Ray's API server asks the cloud providers'
    # metadata addresses where it runs. Nothing here needs that server, and no option turns it off.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(config.address or "local", **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise HVDError(f"Cannot start Ray ({first_line(error)}); check ray.address.") from error
    if callable(on_sigterm):  # Ray has replaced the command's handler
        signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield ray
    finally:
        ray.shutdown()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
