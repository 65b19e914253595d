"""The loader: its options, and saving its place in the run."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from numpy.typing import DTypeLike

from rl_prep.core.errors import OptionError
from rl_prep.core.ids import Ids
from rl_prep.core.messages import count
from rl_prep.core.options import Resize, StrPath, whole
from rl_prep.core.progress import warn
from rl_prep.core.tasks import fair_cores
from rl_prep.disk.manifest import CompactManifest, digest
from rl_prep.loading.agreement import Agreement
from rl_prep.loading.batcher import Batch
from rl_prep.loading.dataset import EpisodeDataset
from rl_prep.loading.device import Mover, checked_device, own_device
from rl_prep.loading.drawing import Drawing, parse_size
from rl_prep.loading.iteration import Iteration, Setup, Transform, accelerate_processes
from rl_prep.loading.schedule import (
    Place,
    Ranks,
    Schedule,
    check_setting,
    check_state,
    has_process_group,
    local_ranks,
    make_state,
)
from rl_prep.loading.supply import Supply, open_supply

_MOST_WORKERS, _MOST_DECODERS = 8, 16  # copying is bound by memory sooner than decoding is


class StandInSampler:
    """The parts of a DataLoader that frameworks reach for.

    Lightning names each epoch through `loader.sampler.set_epoch`. accelerate resumes by building a DataLoader of its
    own from `loader.batch_sampler`, less its first items, and `loader.collate_fn`. Here the items are empty, and the
    collate function gives the loader's batch with the number of the latest one. So skipped batches are never made.
    """

    def __init__(self, loader: "Loader", place: Place) -> None:
        self._loader, self._place = loader, place
        self._number = 0
        self._batches: Iterator[Batch] | None = None

    def set_epoch(self, epoch: int) -> None:
        self._place.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        self._place.begin()
        self._batches = None
        for self._number in range(len(self)):  # noqa: B020
            yield []
        self._place.hand_over(self._place.epoch, self._number)  # also if every batch was skipped
        self._place.end()
        self._batches = None

    def collate(self, _: object) -> Batch:
        if self._batches is None:
            self._place.jump(self._place.epoch, self._number)
            self._batches = iter(self._loader)
        return next(self._batches)


class Loader:
    """Batches from an `EpisodeDataset` or from any rl-prep folder, prefetched on threads.

    The order depends only on the seed, the epoch and the global batch size, so a run resumes exactly from
    `state_dict()`. Iterating again starts the next epoch. docs/python.md describes each argument.
    """

    _mover: tuple[tuple[int, torch.device], Mover] | None = None  # with the process and the device that it is for

    def __init__(
        self,
        data: EpisodeDataset | StrPath,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        device: torch.device | str | int = "cpu",
        drop_last: bool = False,
        infinite: bool = False,
        weights: Any = None,
        sample_by: str = "step",
        shares: Mapping[Any, float] | None = None,
        order: str = "global",
        pool: int | str = "2GB",
        cache: int | str | None = None,
        disk_cache: int | str | None = None,
        recent: int | None = None,
        transform: Transform | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        workers: int | None = None,
        split: str | None = None,
        resize: Resize | None = None,
        normalize: str | None = None,
        dtype: torch.dtype | DTypeLike | None = None,
        fit: str | None = None,
        crop: int | str | Sequence[int] | None = None,
        shift: int | None = None,
        draw_per: str | None = None,
        episodes: Ids | None = None,
        exclude: Ids | None = None,
        where: Sequence[str] = (),
        rows: Sequence[str] = (),
    ) -> None:
        self._seed, self._drop_last, self._ranks = whole("seed", seed), bool(drop_last), Ranks.of(rank, world_size)
        given: dict[str, Any] = {"split": split, "resize": resize, "normalize": normalize, "dtype": dtype}
        given |= {"fit": fit, "crop": crop, "shift": shift, "draw_per": draw_per}
        given |= {"episodes": episodes, "exclude": exclude, "where": where or None, "rows": rows or None}
        opening = {name: value for name, value in given.items() if value is not None}
        kept = None if disk_cache is None else parse_size("disk_cache", disk_cache)
        drawing = Drawing(bool(shuffle), weights, sample_by, shares, order, pool, cache, kept)
        self._supply = open_supply(data, opening, batch_size, self._drop_last, drawing, recent)
        self.dataset = self._supply.dataset  # None over ready-made shards
        self._device, self._transform, self._infinite = checked_device(device), transform, infinite
        self._workers = None if workers is None else whole("workers", workers)
        self._place = Place()
        self._iteration: weakref.ref[Iteration] | None = None
        self._stand_in: weakref.ref[StandInSampler] | None = None
        self._supply.check(self._schedule(0, self._ranks.count))  # which refuses an epoch without batches

    def _evaluates(self, world_size: int, supply: Supply) -> bool:
        """Whether each sample must count once. A training split in order is taken so too, unless that would leave
        some rank a step short, for which the others' gradients would wait."""
        if self._infinite or (supply.shuffle and not supply.is_held_out):
            return False
        size, batch_size = supply.samples
        return supply.is_held_out or (batch_size > 1 and size >= world_size)

    def _schedule(self, rank: int, world_size: int, supply: Supply | None = None) -> Schedule:
        supply, shares_rest = supply or self._supply, world_size > 1 and not self._drop_last
        each_once = shares_rest and self._evaluates(world_size, supply)
        size, batch_size = supply.samples if each_once else (supply.size, supply.batch_size)
        fills = accelerate_processes() > 1 if each_once else shares_rest  # accelerate gathers batches of one size
        schedule = Schedule(size, batch_size, self._seed, self._drop_last, rank, world_size, fills)
        if self._drop_last and not schedule.batches:
            raise OptionError(
                f"With drop_last, an epoch would have no batch: there is too little data for one full batch on each of "
                f"{world_size} rank(s). Use a smaller batch size, or drop_last=False."
            )
        return schedule

    def _world_size(self) -> int:
        """Until a process group says otherwise, a loaded state is believed."""
        if self._place.restored and not self._ranks.are_known:
            return self._place.restored // self._supply.batch_size
        return self._ranks.count

    def _settings(self, world_size: int, supply: Supply) -> dict[str, Any]:
        return {
            "data": supply.fingerprint,
            "seed": self._seed,
            "global_batch": supply.batch_size * world_size,
            "shuffle": supply.shuffle,
            "drop_last": self._drop_last,
            "sample_by": supply.sample_by,
            **supply.order_settings,
            **({"recent": recent} if (recent := supply.movable and supply.movable.source.recent) else {}),
        }

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        self._agree()
        return self._schedule(self._ranks.own, self._world_size()).batches

    def __repr__(self) -> str:
        (size, batch_size), ranks = self._supply.samples, self._world_size()
        order = self._supply.order_settings.get("order", "shuffled" if self._supply.shuffle else "in order")
        order = "by weight" if self._supply.current_weights else order
        data = f"ready-made shards with {count(size, 'sample')}" if self.dataset is None else repr(self.dataset)
        return (
            f"<{type(self).__name__}: {count(len(self), 'batch')} of {batch_size}, {order}, rank {self._ranks.own} of "
            f"{ranks}, epoch {self.epoch}, on {self._device}, over {data}>"
        )

    @property
    def epoch(self) -> int:
        """The epoch that is under way; between two epochs, the coming one."""
        return self._place.current_epoch(len(self))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Right after `load_state_dict`, naming the state's own epoch keeps its place."""
        self._place.set_epoch(whole("epoch", epoch))

    @cached_property
    def _agreement(self) -> Agreement:
        return Agreement()

    def _take(self, supply: Supply) -> None:
        if supply is self._supply:
            return
        supply.check(self._schedule(0, self._world_size(), supply))
        before, after = (own.movable and own.movable.source.made.measures for own in (self._supply, supply))
        if before and after and before is not after and digest(before.scaling) != digest(after.scaling):
            warn(
                "The batches are now scaled as when the run first opened the store, which has grown since. Take the "
                "scaling from loader.dataset."
            )
        self._supply, self.dataset = supply, supply.dataset
        self._place.renewals, self._place.jumps = self._place.renewals + 1, self._place.jumps + 1

    def _agree(self, starts: bool = False) -> None:
        """Ranks open a store that is being recorded at different moments."""
        if (starts or has_process_group()) and self._ranks.count > 1 and (supply := self._supply.movable):
            agreed = self._agreement.opened(supply.source, self._ranks.own)
            self._take(supply if agreed is supply.source else supply.over(agreed))

    def refresh(self) -> int:
        """Take in the episodes that the store has gained, from the next batch on, and begin a new epoch.

        Returns how many it has gained. With none, nothing changes. Call it on every rank at the same step.
        """
        self._agree()
        supply = self._supply.movable
        if not supply or isinstance(supply.source.whole.store.folder.manifest, CompactManifest):
            raise OptionError("Shards and selections have fixed samples. To refresh, load a store or a dataset.")
        source = supply.source
        later = self._agreement.refreshed(source, self._ranks.now()[0]) if self._ranks.count > 1 else source.refreshed()
        if gained := later.whole.store.spec.episodes - source.whole.store.spec.episodes:
            self._take(supply.over(later))
            self._place.begin_anew()
        return gained

    def _set_weights(self, values: Any, index: Any = None) -> None:
        self._place.jumps += 1  # even where they are refused, since threads may have drawn while they were tried
        self._supply.set_weights(values, index)

    def update_weights(self, weights: Any, index: Any = None) -> None:
        """Replace all weights, or those of the samples in `index`, from the next batch on."""
        if self._supply.current_weights is None:
            raise OptionError("This loader does not sample by weight. Create it with weights=... first.")
        self._set_weights(weights, index)

    def state_dict(self) -> dict[str, Any]:
        """Counts the batches handed over, not those prefetched. It is the same on every rank."""
        self._agree()
        settings = self._settings(self._world_size(), self._supply)
        source = self._supply.movable and self._supply.movable.source
        if source and (source.whole.store.pointers or source.whole.store.folder.journal):  # else it never grew
            settings["episodes"] = list(source.states)
        return make_state(settings, self._supply.current_weights, epoch=self._place.epoch, batch=self._place.batch)

    def _as_saved(self, state: Mapping[str, Any]) -> Supply:
        """Over the episodes that a state had, where the store has grown since."""
        if not (supply := self._supply.movable) or not isinstance(state, Mapping) or "data" not in state:
            return self._supply
        source = supply.source
        check_setting("recent", state.get("recent"), source.recent)
        is_same = state["data"] == self._supply.fingerprint  # compact shards' states name no episodes either
        then = source.at(state.get("episodes", source.states if is_same else ["", ""]))
        return supply.over(then) if then and then.states != source.states else supply

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        world_size = self._ranks.count
        if not self._ranks.are_known and isinstance(state, Mapping) and isinstance(state.get("global_batch"), int):
            world_size = max(state["global_batch"] // self._supply.batch_size, 1)  # checked when iteration starts
        supply = self._as_saved(state)
        check_state(state, self._settings(world_size, supply), ("epoch", "batch"), bool(supply.current_weights))
        if state["batch"] > (batches := self._schedule(0, world_size, supply).batches):
            raise OptionError(f"The state is at batch {state['batch']}, but an epoch has only {batches}.")
        self._take(supply)
        self._agreement.is_settled = True
        if state["weights"] is not None:
            self._set_weights(state["weights"])
        self._place.restore(int(state["epoch"]), int(state["batch"]), batches, state["global_batch"])

    def _start(self) -> Setup:
        self._agree(starts=True)
        schedule = self._schedule(*self._ranks.now())
        if self._place.restored:
            check_setting("global_batch", self._place.restored, self._supply.batch_size * schedule.world_size)
        if schedule.size < schedule.world_size and not schedule.fills:
            raise OptionError(
                f"{schedule.world_size} ranks cannot share {count(schedule.size, 'validation sample')}. Hold out "
                "more, or give this loader world_size=1, so that each rank has them all."
            )
        self._supply.check(schedule)
        owner = os.getpid(), own_device(self._device)
        if self._mover is None or self._mover[0] != owner:
            self._mover = owner, Mover(owner[1], *self._supply.form)
        mover, most = self._mover[1], _MOST_DECODERS if self._supply.decodes else _MOST_WORKERS
        workers = min(fair_cores(local_ranks()), most) if self._workers is None else self._workers
        return Setup(
            self._supply.maker(schedule, mover, self._place.pace),
            mover,
            self._evaluates(schedule.world_size, self._supply),
            workers,
        )

    def __iter__(self) -> Iterator[Batch]:
        if self._iteration and (earlier := self._iteration()):
            earlier.replace()
        iteration = Iteration(self._place, self._start, self._transform, self._infinite)
        self._iteration = weakref.ref(iteration)
        return iteration

    def close(self) -> None:
        """End the running iteration and its threads. Dropping the iterator does the same."""
        if self._iteration and (iteration := self._iteration()):
            iteration.close()

    @property
    def sampler(self) -> StandInSampler:
        """This and the next three are for frameworks that expect a DataLoader."""
        if not (self._stand_in and (stand_in := self._stand_in()) is not None):
            self._stand_in = weakref.ref(stand_in := StandInSampler(self, self._place))
        return stand_in

    batch_sampler = sampler
    prefetch_factor = None

    @property
    def collate_fn(self) -> Callable[[object], Batch]:
        return self.sampler.collate

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iteration": None, "_stand_in": None, "_mover": None}
