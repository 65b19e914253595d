"""An environment's steps, gathered until their episode ends."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, RlPrepError
from rl_prep.core.messages import listing
from rl_prep.core.progress import warn
from rl_prep.recording.writer import Writer
from rl_prep.sources.places.in_memory import as_array

_OF_STATES, _OF_STEPS = "infos/", "next.infos/"  # a value that the reset lacks arrives with its step's next state


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, part in value.items():
        yield from _leaves(part, f"{name}/{key}" if name else str(key))


def in_space(value: Any, space: Any, name: str) -> dict[str, Array]:
    """Copies, since an environment may fill the same buffer again, with the types of the space's parts."""
    if parts := getattr(space, "spaces", None):
        keys = parts if isinstance(parts, Mapping) else range(len(parts))
        return {own: leaf for key in keys for own, leaf in in_space(value[key], parts[key], f"{name}/{key}").items()}
    array = np.array(as_array(value), None if isinstance(value, str) else space.dtype)
    return {
        name: array.reshape(space.shape) if space.shape is not None and array.size == np.prod(space.shape) else array
    }


def _numbers(info: Mapping[str, Any]) -> dict[str, Array]:
    """A lone number is float64, so that it may be whole in one episode and not in the next, or absent."""
    found = {}
    for name, value in _leaves(info, ""):
        if isinstance(value, int | float | np.number | np.bool_ | np.ndarray) or hasattr(value, "detach"):
            array = as_array(value)
            if array.dtype.kind in "biuf":
                found[name] = np.array(array, None if array.ndim else np.float64)
    return found


@dataclass
class Steps:
    """One episode. It has an observation and an info from its reset, and one more of each for every step."""

    observations: list[dict[str, Array]]
    infos: list[dict[str, Array]]
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminal: bool = False


class Recorder:
    """Keeps an episode under way for each environment, by its number."""

    def __init__(self, writer: Writer, info: bool | Collection[str]) -> None:
        self.writer, self._running, self._ended = writer, dict[int, Steps](), list[Steps]()
        self._info, self._told = [info] if isinstance(info, str) else info, set[str]()

    def is_running(self, env: int) -> bool:
        return env in self._running

    def _kept(self, info: Mapping[str, Any]) -> dict[str, Array]:
        if isinstance(self._info, bool):
            return _numbers(info) if self._info else {}
        return _numbers({key: value for key, value in info.items() if key in self._info})

    def begin(self, env: int, observation: dict[str, Array], info: Mapping[str, Any]) -> None:
        self.end(env)
        self._running[env] = Steps([observation], [self._kept(info)])

    def step(
        self, env: int, action: Array, reward: Any, observation: dict[str, Array], info: Mapping[str, Any]
    ) -> None:
        steps = self._running[env]
        kept, number = self._kept(info), float(as_array(reward).item())
        steps.observations.append(observation)
        steps.infos.append(kept)
        steps.actions.append(action)
        steps.rewards.append(number)

    def check_last(self, env: int, last: dict[str, Array], first: dict[str, Array]) -> None:
        """Gymnasium does not copy a last observation before it resets in the same step."""
        before = self._running[env].observations[-1]
        has_moved = any(own.dtype.kind == "f" and not np.array_equal(own, before[name]) for name, own in last.items())
        if has_moved and all(np.array_equal(own, first[name]) for name, own in last.items()):
            self._tell(
                "An episode's last observation equals the next one's first. If the environment fills the same array "
                "again, the reset overwrote it. Have it return copies, or use another autoreset mode."
            )

    def end(self, env: int, terminal: bool = False) -> None:
        if (steps := self._running.pop(env, None)) and steps.actions:
            steps.terminal = terminal
            self._ended.append(steps)

    def _info_arrays(self, infos: list[dict[str, Array]]) -> dict[str, list[Array]]:
        """The first episode decides which there are. A later one has NaN where it lacks one."""
        shapes = [{key: own.shape for key, own in info.items()} for info in infos]
        everywhere = [key for key, shape in shapes[1].items() if all(own.get(key) == shape for own in shapes[1:])]
        if (names := self.writer.names) is None:
            names = [(_OF_STATES if shapes[0].get(key) == shapes[1][key] else _OF_STEPS) + key for key in everywhere]
        arrays = {}
        for name in (name for name in names if name.startswith((_OF_STATES, _OF_STEPS))):
            key, own = name.partition("/")[2], infos[name.startswith(_OF_STEPS) :]
            like = next((info[key] for info in own if key in info), np.zeros(()))
            if not all(key in info for info in own):
                if like.dtype.kind != "f":
                    raise DataError(
                        f"Some steps lack info[{key!r}], which the store has. Record without it, with `info`."
                    )
                self._tell(f"Some steps lack info[{key!r}], so {name!r} is NaN there.")
            arrays[name] = [info[key] if key in info else np.full_like(like, np.nan) for info in own]
        if new := [key for key in everywhere if _OF_STATES + key not in arrays and _OF_STEPS + key not in arrays]:
            self._tell(f"The store has no column for {listing(map(repr, new))} of `info`, so that is not recorded.")
        return arrays

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def write(self) -> None:
        """Add the episodes that have ended. One that is refused does not take the others with it."""
        errors = []
        while self._ended:
            steps = self._ended.pop(0)
            observed = {name: [own[name] for own in steps.observations] for name in steps.observations[0]}
            try:
                arrays = {
                    **observed,
                    "actions": steps.actions,
                    "rewards": steps.rewards,
                    **self._info_arrays(steps.infos),
                }
                self.writer.add(arrays, terminal=steps.terminal)
            except RlPrepError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def close(self) -> None:
        try:
            for env in sorted(self._running):
                self.end(env)
            self.write()
        finally:
            self.writer.close()
