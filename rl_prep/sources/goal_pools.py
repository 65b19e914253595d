"""Reading and writing pools of goals."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, FolderError, OptionError
from rl_prep.core.messages import listing, shape_text
from rl_prep.core.options import StrPath, as_path
from rl_prep.disk import images
from rl_prep.disk.workspace import replacing
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.npz import open_npz
from rl_prep.sources.places.folder import LocalFiles


def _read_folder(path: Path) -> Array:
    files, pictures = LocalFiles(path, None), []
    for name in (name for name in files.sizes if name.lower().endswith(images.SUFFIXES)):
        try:
            pictures.append(images.decode(files.path(name).read_bytes(), 3))
        except images.BadFrame as problem:
            raise DataError(f"Cannot decode {path / name}: {problem}. Remove it from the pool.") from None
    if len(shapes := {shape_text(picture.shape[:2]) for picture in pictures}) != 1:
        raise OptionError(
            f"The goal pool {path} must hold images of one size, but its sizes are: {listing(sorted(shapes))}."
        )
    return np.stack(pictures)


def read_goal_pool(path: Path) -> dict[str, Array]:
    if not path.exists():
        raise OptionError(f"The goal pool {path} does not exist. Give an .npz of named arrays, or a folder of images.")
    if path.is_dir():
        return {"image": _read_folder(path)}
    with reading(str(path)), open_npz(path, path.name) as (arrays, _, _):
        return {name: array[:] for name, array in arrays.items()}


def _named(value: Any, default: str) -> dict[str, Array]:
    """Copies, because an environment may draw each picture into the same buffer."""
    return {name: np.array(part) for name, part in (value if isinstance(value, Mapping) else {default: value}).items()}


def render_goal_pool(
    env: Any,
    goals: Iterable[Any] | Mapping[str, Any],
    render: Callable[[Any], Any],
    out: StrPath,
    *,
    overwrite: bool = False,
) -> Path:
    """Render each goal once, and save the goals with their pictures as an .npz for `goal_pool`. Returns `out`.

    `env` needs `get_env_state()`, `set_to_goal(goal)` and `set_env_state(state)`; its state is restored, also on an
    error. `goals` is a sequence of goals or a dict of arrays. `render(env)` gives uint8 [H, W, C], or a dict of such
    by camera. Unnamed goals are saved as `achieved_goal`, and unnamed pictures as `image`.
    """
    out = as_path("out", out)
    if out.exists() and not overwrite:
        raise FolderError(f"{out} exists. Pass overwrite=True to replace it, or choose another name.")
    if isinstance(goals, Mapping):
        goals = [dict(zip(goals, values, strict=True)) for values in zip(*goals.values(), strict=True)]
    entries, state = [], deepcopy(env.get_env_state())
    try:
        for goal in goals:
            entry = _named(goal, "achieved_goal")
            env.set_to_goal(goal)
            pictures = _named(render(env), "image")
            if any(picture.dtype != np.uint8 or picture.ndim not in (2, 3) for picture in pictures.values()):
                raise OptionError(
                    "render(env) must return uint8 of shape [height, width, channels], or a dict of such."
                )
            entries.append(entry | pictures)
    finally:
        env.set_env_state(state)
    if len({tuple((name, part.shape) for name, part in entry.items()) for entry in entries}) != 1:
        raise OptionError("Give at least one goal, and goals and pictures that all have the same names and shapes.")
    arrays: dict[str, Any] = {name: np.stack([entry[name] for entry in entries]) for name in entries[0]}
    with replacing(out) as file:
        np.savez_compressed(file, **arrays)
    return out
