"""The loader's order, for a plain torch DataLoader."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch

from rl_prep.core.draws import Draws
from rl_prep.core.errors import OptionError
from rl_prep.core.options import whole
from rl_prep.loading.epoch import callers, in_epoch
from rl_prep.loading.order import Order, Weights
from rl_prep.loading.schedule import Ranks, check_state, make_state

_CHUNK = 1024


def _is_called_by(*classes: str) -> bool:
    return any(frame.f_code.co_qualname.partition(".")[0] in classes for frame in callers())


def _refuse_second_dealing() -> None:
    """accelerate deals the batches of a prepared DataLoader itself, and tells the sampler nothing of it."""
    if _is_called_by("BatchSamplerShard", "DataLoaderDispatcher"):
        raise OptionError(
            "accelerate deals this DataLoader's batches to the ranks, and so does the sampler, which would lose data. "
            "Give the sampler world_size=1, or keep the DataLoader out of accelerator.prepare."
        )


class _Stream(torch.utils.data.DistributedSampler[int]):
    """Epochs of `length` positions laid end to end, of which rank r takes r, r + ranks, and so on.

    It takes nothing from its base class but the name, by which Lightning knows not to deal it a second time.
    """

    _is_ahead = False  # whether a DataLoader's workers have drawn samples that its caller has not had

    def __init__(self, order: Order, length: int, seed: int, rank: int | None, world_size: int | None) -> None:
        self._order, self._length, self._seed = order, length, whole("seed", seed)
        self._ranks = Ranks.of(rank, world_size)
        self._settings = {"data": f"{order.size}/{length}", "seed": self._seed, "shuffle": order.shuffle}
        self._origin = self._position = 0  # counted over all ranks: where this iteration began, and where it is
        self._restored = False

    def _run(self, stop: int | None) -> Iterator[int]:
        rank, world_size = self._ranks.now()
        if world_size > 1:
            _refuse_second_dealing()
        self._origin, self._restored = self._position, False
        self._is_ahead = _is_called_by("_MultiProcessingDataLoaderIter")
        while stop is None or self._position < stop:
            epoch, start = divmod(self._position + rank, self._length)
            positions = np.arange(start, min(start + _CHUNK * world_size, self._length), world_size)
            weights, expected = self._order.weights, self._position
            version = weights and weights.version
            for sample in self._order.samples(Draws(self._seed, epoch, positions)).tolist():
                expected = self._position = expected + world_size
                yield in_epoch(sample, epoch)
                is_stale = weights and weights.version != version
                if is_stale or self._position != expected or (stop and expected >= stop):
                    break
        self._is_ahead = False

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Right after `load_state_dict`, naming the state's own epoch keeps its place."""
        if not (self._restored and epoch == self._position // self._length):
            self._origin = self._position = whole("epoch", epoch) * self._length
            self._is_ahead = False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """A DataLoader with workers draws ahead of its caller. With one, pass `consumed`: the samples that this
        rank has used since the iteration began."""
        if consumed is None and self._is_ahead:
            raise OptionError(
                "The DataLoader's workers have drawn ahead, and a resumed run would skip those samples. Pass "
                "state_dict(consumed=N), where N is the samples that this rank has used since the iteration began."
            )
        position = (
            self._position if consumed is None else self._origin + whole("consumed", consumed) * self._ranks.count
        )
        return make_state(self._settings, self._order.weights, position=position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._settings, ("position",), self._order.weights is not None)
        if state["weights"] is not None:
            self._order.set_weights(state["weights"])
        self._origin = self._position = int(state["position"])
        self._restored, self._is_ahead = True, False


class InfiniteSampler(_Stream):
    """Every sample once an epoch, epoch after epoch. `data` is a dataset or its length."""

    def __init__(
        self,
        data: Sized | int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        size = whole("The length of the data", len(data) if isinstance(data, Sized) else data, 1)
        super().__init__(Order(size, bool(shuffle)), size, seed, rank, world_size)
        self._own: Iterator[int] | None = None

    __len__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> int:
        self._own = self._own or self._run(None)
        return next(self._own)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own": None}

    def __iter__(self) -> Iterator[int]:
        return self._run(None)


class WeightedSampler(_Stream):
    """Draws with replacement. An epoch has `num_samples` draws, by default one for each weight, shared evenly by
    the ranks."""

    def __init__(
        self,
        weights: Any,
        num_samples: int | None = None,
        *,
        seed: int = 0,
        infinite: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        checked = Weights(weights)
        size = len(checked.values)
        length = size if num_samples is None else whole("num_samples", num_samples, 1)
        super().__init__(Order(size, True, checked), length, seed, rank, world_size)
        self._infinite = infinite
        len(self)  # refuses an epoch that is too short

    def __len__(self) -> int:
        if self._length < self._ranks.count:
            raise OptionError(f"An epoch of {self._length} draws leaves some rank without any. Raise num_samples.")
        return self._length // self._ranks.count

    def update_weights(self, weights: Any, index: Any = None) -> None:
        """Replace all weights, or those of the samples in `index`, from the next draw on."""
        self._order.set_weights(weights, index)

    def __iter__(self) -> Iterator[int]:
        if self._infinite:
            return self._run(None)
        epoch, start = divmod(self._position, self._length)
        if start and (not self._restored or self._length - start < self._ranks.count):
            epoch += 1
            self._position = epoch * self._length
        return self._run((epoch + 1) * self._length - self._ranks.count + 1)
