"""The engine's `map` on Ray. Tasks carry paths and row numbers; the data moves over a shared file system."""

import logging
import os
import pickle
import site
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rl_prep.core.errors import OptionError, RlPrepError
from rl_prep.core.progress import Advance
from rl_prep.core.tasks import T, Work, cores

_RETRIES = 3


def _call(pickled: bytes, home: str | None) -> Any:
    """Unpickling may already load a model, so a private instance's worker first gets the user's home folder back."""
    if home:
        os.environ["HOME"] = home
    return pickle.loads(pickled)()


@cache
def _private_home() -> "tempfile.TemporaryDirectory[str]":
    """One for the process: Ray saves its token there only once, and each later instance needs it too."""
    home = tempfile.TemporaryDirectory(prefix="rl-prep-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


@contextmanager
def private_instance_settings() -> Iterator[None]:
    """The environment in which to start Ray processes that stay on loopback and call nobody.

    Even with usage statistics off, Ray's head asks the cloud metadata addresses where it runs, unless it finds a
    cluster file in the home folder. So its processes get a home folder with an empty one.
    """
    settings = {
        "HOME": _private_home().name,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the node's address
    }
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Ray reads its loopback setting once, on import, which may have been before `private_instance_settings`.

    It has no public way to say so later: `ray.init` replaces an address of 127.0.0.1 with the machine's own.
    """
    from ray._private import ray_constants

    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise OptionError(
            "rl-prep cannot keep this version of Ray on the loopback address. Start Ray yourself and give "
            "--ray-address, or use --engine local."
        )
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


class Ray:
    """Connects on first use. A program that has already called `ray.init` keeps its own connection."""

    def __init__(self, address: str | None, workers: int | None) -> None:
        if find_spec("ray") is None:
            raise OptionError(
                '--engine ray needs Ray. Install the extra: run `pip install ".[ray]"` in a clone of rl-prep, '
                "or `pip install ray`."
            )
        self._address, self._workers = address, workers
        self._exits = ExitStack()
        self._ray: Any = None
        self._home: str | None = None  # the user's, where the workers start with another

    def _connect(self) -> Any:
        home = os.path.expanduser("~")
        if not self._address:
            self._exits.enter_context(private_instance_settings())
        import ray

        if not ray.is_initialized():
            if not self._address:
                self._exits.enter_context(_on_loopback())
            local = {"num_cpus": self._workers or cores(), "num_gpus": 0, "object_store_memory": 100 << 20}
            settings: dict[str, Any] = {} if self._address else {**local, "include_dashboard": False}
            try:
                ray.init(self._address or "local", logging_level=logging.ERROR, log_to_driver=False, **settings)
            except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise OptionError(
                    f"Cannot start or reach Ray at {self._address or 'this machine'}: {error}",
                    "Check --ray-address with `ray status`, or use --engine local.",
                ) from error
            self._exits.callback(ray.shutdown)
            self._home = None if self._address else home
        if not self._address:
            os.environ["HOME"] = home  # Ray's own processes have started, and keep the other one
        return ray

    def map(self, work: Sequence[Work[T]], advance: Advance) -> list[T]:
        if not work:
            return []
        ray = self._ray = self._ray or self._connect()
        remote = ray.remote(max_retries=_RETRIES)(_call)
        limit = self._workers or 4 * max(1, int(ray.cluster_resources().get("CPU", 1)))
        results: dict[int, T] = {}
        running: dict[Any, int] = {}
        try:
            while len(results) < len(work):
                while len(running) < limit and (number := len(results) + len(running)) < len(work):
                    running[remote.remote(ray.cloudpickle.dumps(work[number][0]), self._home)] = number
                for done in ray.wait(list(running), timeout=1)[0]:
                    number = running.pop(done)
                    results[number] = ray.get(done)
                    advance(work[number][1])
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, RlPrepError | OSError):
                raise cause from None
            raise RlPrepError(
                f"A Ray task failed: {str(error).strip().splitlines()[-1]}",
                "Every node needs this version of rl-prep and the same paths. "
                "The same command again keeps the finished files.",
            ) from error
        finally:
            for task in running:
                ray.cancel(task, force=True)
        return [results[number] for number in range(len(work))]

    def close(self) -> None:
        self._exits.close()
