"""A job's input in a form that a worker in another process can open for itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Generic
from uuid import UUID, uuid4

from rl_prep.core.errors import FolderError
from rl_prep.core.tasks import T
from rl_prep.remote.address import Place
from rl_prep.sets.dataset import Dataset

_opened: dict[UUID, Any] = {}


class Portable(ABC, Generic[T]):
    dataset: Dataset

    def __init__(self, path: Place, options: T, contents: str | None = None) -> None:
        self.options, self._run = options, uuid4()
        self._open(path, options, contents)

    @abstractmethod
    def _open(self, path: Place, options: T, contents: str | None) -> None:
        """Set `dataset`, with its store in the state that `contents` names, and whatever else the tasks need."""

    def __reduce__(self) -> tuple[Any, ...]:
        folder, contents = self.dataset.folder, self.dataset.store.contents
        opening = partial(_reopened, type(self), folder.path, self.options, folder.manifest.checksum, contents)
        return once_a_run, (self._run, opening)


def once_a_run(run: UUID, opening: Callable[[], T]) -> T:
    """However many of a job's tasks a worker gets. One that outlives the job does not use the files it opened then."""
    if run not in _opened:
        _opened.clear()
        _opened[run] = opening()
    opened: T = _opened[run]
    return opened


def _reopened(kind: Any, path: Place, options: Any, checksum: str, contents: str) -> Portable[Any]:
    opened: Portable[Any] = kind(path, options, contents)
    if opened.dataset.folder.manifest.checksum != checksum:
        raise FolderError(f"{path} changed while it was being read. Run the command again.")
    return opened
