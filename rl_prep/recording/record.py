"""`Record`, which can be imported without Gymnasium."""

from collections.abc import Collection
from typing import Any

from rl_prep.core.errors import OptionError
from rl_prep.core.options import StrPath


def Record(
    env: Any, path: StrPath, *, render: bool = False, info: bool | Collection[str] = True, fps: float | None = None
) -> Any:
    """Wrap a Gymnasium environment, or a vector one, so that each episode is added to the store at `path` as it ends.

    `render` also records what `env.render()` shows. `info` may name the keys of `info` to keep, or be False.
    Closing it keeps the unfinished episodes as time-outs.
    """
    try:
        import gymnasium
    except ImportError:
        raise OptionError("Record needs Gymnasium 1.1 or newer. Install it, or add episodes with a Writer.") from None
    from rl_prep.recording.wrappers import RecordOne, RecordVector

    if isinstance(env, gymnasium.Env):
        return RecordOne(env, path, render, info, fps)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return RecordVector(env, path, render, info, fps)
    raise OptionError(f"Record takes a Gymnasium environment, not a {type(env).__name__}. For others, use a Writer.")
