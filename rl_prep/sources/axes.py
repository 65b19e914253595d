"""Telling from a file's arrays whether they have an axis of episodes or of environments beside that of the steps."""

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.messages import shape_text
from rl_prep.sources.files.arrays import Arrays, LazyArray
from rl_prep.sources.files.views import row_bytes
from rl_prep.sources.questions import Answer, Question, first_rows
from rl_prep.sources.roles import FLAGS, Roles

_LOOK_BYTES, _LOOK_ROWS = 16 << 20, 64
_CLEARLY = 2  # times as far, for one axis to be the steps'

_AS_STEPS = Answer("Each row is one step", {"axes": "step"})
_AS_EPISODES = Answer("Each row is an episode, with its steps along the second axis", {"axes": "episode,step"})
_AS_ENVIRONMENTS = Answer("Each row is a step of several environments", {"axes": "step,env"})


def _pace(values: Array, axis: int) -> float:
    """How far the values usually move along an axis."""
    moves = np.abs(np.diff(values[:, :_LOOK_ROWS].astype(np.float32), axis=axis))
    return float(np.median(moves.reshape(*moves.shape[:2], -1).mean(2))) if moves.size else np.inf


def _second_axis(observed: Array, acting: dict[str, Array], lengths: set[int], has_signals: bool) -> str | None:
    """The axes, where the arrays share their second one. None where the data does not tell."""
    if len(lengths) > 1:
        return "step,env" if has_signals else None
    if any(rows.shape[1] < observed.shape[1] for rows in acting.values()):
        return "episode,step"
    down, across = _pace(observed, 0), _pace(observed, 1)
    if down > _CLEARLY * across and (has_signals or observed.ndim > 4 or np.isfinite(down)):
        return "episode,step"
    return "step,env" if across > _CLEARLY * down and has_signals else None


def _overlap(actions: Array) -> bool:
    """Whether a third of the rows begin with what the row before them ends with, as windows do."""
    flat = actions.reshape(*actions.shape[:2], -1)
    varied = (flat != flat[:, :1]).any((1, 2))
    repeats = (varied[1:] & (flat[:-1, by:] == flat[1:, :-by]).all((1, 2)) for by in range(1, flat.shape[1]))
    return len(flat) > 1 and any(3 * own.sum() >= len(own) for own in repeats)


def _head(array: LazyArray) -> Array:
    return array[: min(max(_LOOK_BYTES // max(row_bytes(array), 1), 2), _LOOK_ROWS)]


def _unless_windows(file: str, arrays: Arrays, roles: Roles) -> str | Question:
    for name in roles.get("action", ()):
        if arrays[name][:1].ndim > 2 and _overlap(head := _head(arrays[name])):
            problem = (
                f"The rows of {name!r} in {file} overlap, so they look like ready-made windows and not like steps. "
                "Windows cannot be cut again; if you have the steps that they were made from, fetch those."
            )
            answer = Answer("Each row is one step, whose action is the whole window", _AS_STEPS.entries)
            return Question(problem, [answer], [first_rows(name, head)])
    return "step"


def find_axes(file: str, arrays: Arrays, roles: Roles) -> str | Question:
    shapes = {name: array[:1].shape[1:] for name, array in arrays.items()}
    films = [name for name, shape in shapes.items() if len(shape) == 4 and {shape[1], shape[3]} & {1, 3}]
    observed = next(iter((*roles.get("state", ()), *films)), None)
    if not observed or not shapes[observed] or arrays[observed][:1].dtype.kind not in "biuf":
        return _unless_windows(file, arrays, roles)
    signals = [name for role in ("reward", *FLAGS) for name in roles.get(role, ()) if shapes[name] not in ((), (1,))]
    acting = [name for role in ("action", "reward", *FLAGS) for name in roles.get(role, ())]
    stepwise = [name for name in acting if shapes[name] or name in roles.get("action", ()) or not signals]
    width = shapes[observed][0]
    shared = width > 1 and all(shapes[name][:1] in ((width,), (width - 1,)) for name in stepwise)
    if not shared or not (signals or (len(shapes[observed]) > 1 and (stepwise or films))):
        return _unless_windows(file, arrays, roles)
    lengths = {len(arrays[name]) for name in (observed, *stepwise)}
    heads = {name: _head(arrays[name]) for name in stepwise}
    return _second_axis(_head(arrays[observed]), heads, lengths, bool(signals)) or Question(
        f"The arrays of {file} share their first two axes. Which one counts the steps?",
        [_AS_EPISODES, _AS_ENVIRONMENTS, _AS_STEPS],
        [f"{name}: {shape_text((len(arrays[name]), *shapes[name]))}" for name in (observed, *stepwise)],
    )
