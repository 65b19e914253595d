"""The Gymnasium wrappers behind `Record`. They tell the recorder where each episode begins and ends.

After a step that ends an episode, a vector environment has one of three modes:

    next step   that step gave the last observation; the next one only resets, and ignores its action
    same step   that step already gave the next episode's first observation, and the last one is in `info`
    disabled    the caller resets those that ended
"""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.options import StrPath
from rl_prep.recording.steps import Recorder, in_space
from rl_prep.recording.writer import Writer
from rl_prep.sources.places.in_memory import as_array

Env = gymnasium.Env[Any, Any]
Info = dict[str, Any]

_ARRAYS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_NOT_RESET = "An environment was stepped without a reset since its last episode, so the step belongs to none. Reset it."


def _is_fixed(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_fixed, space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces))
    return not isinstance(space, spaces.Sequence | spaces.Graph | spaces.OneOf)


def _check(env: Env | VectorEnv, observed: spaces.Space[Any], acted: spaces.Space[Any], render: bool) -> None:
    if not isinstance(acted, _ARRAYS):
        raise OptionError(
            f"An action must be one array, but this space is {acted}. Record inside a wrapper that joins it."
        )
    if not _is_fixed(observed):
        raise OptionError(f"The observations of {observed} have no fixed shape. Give them one with a wrapper.")
    if render and env.render_mode != "rgb_array":
        raise OptionError('To record frames, make the environment with render_mode="rgb_array".')


def _observed(observation: Any, space: spaces.Space[Any], frame: Any) -> dict[str, Array]:
    return in_space(observation, space, "observations") | ({} if frame is None else {"image": as_array(frame).copy()})


def _resets_itself(env: Env) -> bool:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, gymnasium.wrappers.Autoreset):
        env = env.env
    return isinstance(env, gymnasium.Wrapper)


class RecordOne(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, path: StrPath, render: bool, info: bool | Collection[str], fps: float | None) -> None:
        _check(env, env.observation_space, env.action_space, render)
        super().__init__(env)
        self.writer = Writer(path, fps=fps)
        self._renders, self._recorder, self._resets_itself = render, Recorder(self.writer, info), _resets_itself(env)

    def _seen(self, observation: Any) -> dict[str, Array]:
        return _observed(observation, self.observation_space, self.env.render() if self._renders else None)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.begin(0, self._seen(observation), info)
        self._recorder.write()
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        if not (self._recorder.is_running(0) or self._resets_itself):
            raise OptionError(_NOT_RESET)
        taken = in_space(action, self.action_space, "")[""]
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        if not self._recorder.is_running(0):
            self._recorder.begin(0, self._seen(observation), info)
            return result
        self._recorder.step(0, taken, reward, self._seen(observation), info)
        if terminated or truncated:
            self._recorder.end(0, bool(terminated))
            self._recorder.write()
        return result

    def close(self) -> None:
        try:
            self._recorder.close()
        finally:
            self.env.close()


def _info_of(infos: Mapping[str, Any], env: int) -> Info:
    """One environment's. Each key has a mask beside it, of those that gave a value."""
    keys = (key for key in infos if f"_{key}" in infos and infos[f"_{key}"][env])
    return {key: _info_of(infos[key], env) if isinstance(infos[key], Mapping) else infos[key][env] for key in keys}


def _mode_of(env: VectorEnv) -> AutoresetMode:
    """The attribute comes first, since environments of one class can share their `metadata`."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise OptionError('The environment does not say when it resets. Set its metadata["autoreset_mode"].')
    return AutoresetMode(mode)


class RecordVector(VectorWrapper):
    def __init__(
        self, env: VectorEnv, path: StrPath, render: bool, info: bool | Collection[str], fps: float | None
    ) -> None:
        _check(env, env.single_observation_space, env.single_action_space, render)
        self._mode = _mode_of(env)
        if render and self._mode == AutoresetMode.SAME_STEP:
            raise OptionError(
                "With same-step autoreset, an episode's last frame is gone before it can be rendered. Use another "
                "mode, or put the frames into the observations with AddRenderObservation."
            )
        super().__init__(env)
        self.writer = Writer(path, fps=fps)
        self._renders, self._recorder = render, Recorder(self.writer, info)

    def _seen(self, observations: Any) -> list[dict[str, Array]]:
        frames = self.env.render() if self._renders else None
        each = zip(iterate(self.observation_space, observations), frames or [None] * self.num_envs, strict=True)
        return [_observed(own, self.single_observation_space, frame) for own, frame in each]

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        mask = (options or {}).get("reset_mask")  # the call takes it out of `options`
        observations, infos = self.env.reset(seed=seed, options=options)
        for env, seen in enumerate(self._seen(observations)):
            if mask is None or mask[env]:
                self._recorder.begin(env, seen, _info_of(infos, env))
        self._recorder.write()
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        recorder, envs = self._recorder, range(self.num_envs)
        if self._mode != AutoresetMode.NEXT_STEP and not all(map(recorder.is_running, envs)):
            raise OptionError(_NOT_RESET)
        taken = [in_space(own, self.single_action_space, "")[""] for own in as_array(actions)]
        observations, rewards, terminations, truncations, infos = result = self.env.step(actions)
        for env, seen in zip(envs, self._seen(observations), strict=True):
            info, has_ended = _info_of(infos, env), bool(terminations[env] or truncations[env])
            if not recorder.is_running(env):
                recorder.begin(env, seen, info)
            elif has_ended and self._mode == AutoresetMode.SAME_STEP:
                last = _observed(info.pop("final_obs"), self.single_observation_space, None)
                recorder.check_last(env, last, seen)
                recorder.step(env, taken[env], rewards[env], last, info.pop("final_info", {}))
                recorder.end(env, bool(terminations[env]))
                recorder.begin(env, seen, info)
            else:
                recorder.step(env, taken[env], rewards[env], seen, info)
                if has_ended:
                    recorder.end(env, bool(terminations[env]))
        recorder.write()
        return result

    def close(self, **options: Any) -> None:
        try:
            self._recorder.close()
        finally:
            self.env.close(**options)
