"""Deciding what each column is for, from its name and its first rows."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, shell_word
from rl_prep.core.progress import warn
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.frames import first_value, is_camera, is_depth, may_be_float_frames
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.readers.conventions import apply_conventions
from rl_prep.sources.readers.layout import Layout
from rl_prep.sources.roles import BOUNDS, KEYS, Roles, usual_roles


def _find(name: str, among: Collection[str], option: str) -> str:
    if found := names.match(name, among):
        return found
    raise OptionError(f"The source has no {name!r}. Give {option} one of: {listing(among, 100)}.")


def _cameras(
    sample: Mapping[str, Array], options: FetchOptions, videos: Collection[str], float_frames: Collection[str]
) -> tuple[list[str], list[str]]:
    """All columns of frames, and the cameras to keep."""
    forced = [_find(name, [*sample, *videos], "--column frames=") for name in options.roles.get("frames", ())]
    forced += [*float_frames, *(name for name in sample if _before_next(name, [*forced, *float_frames]))]
    framed = [*videos, *(name for name, rows in sample.items() if name in forced or is_camera(name, rows))]
    if options.cameras or "frames" in options.roles:
        return framed, list(dict.fromkeys(_find(name, framed, "--camera") for name in options.cameras))
    for name in (name for name, rows in sample.items() if may_be_float_frames(name, rows)):
        if name not in framed and not _before_next(name, sample):
            flag = f"--column {shell_word(f'frames={name}')}"
            warn(f"{name!r} looks like pictures, but holds floats, so it stays a column. For a camera, say {flag}")
    depth = [name for name in framed if name in sample and is_depth(sample[name])]
    leave_out("array", depth, "more than 8 bits a pixel, as in a depth map, do not fit RGB", warning=True)
    return framed, [name for name in framed if name not in depth and not _before_next(name, framed)]


def _before_next(name: str, columns: Collection[str]) -> str | None:
    """The column `x`, if `name` is `next_x`."""
    plain = names.without_next(name)
    return names.first_of([plain], columns) if plain else None


def _roles(sample: Mapping[str, Array], options: FetchOptions, ignored: Collection[str]) -> dict[str, tuple[str, ...]]:
    given = {
        role: tuple(_find(name, sample, f"--column {role}=") for name in chosen)
        for role, chosen in options.roles.items()
        if role not in ("frames", *BOUNDS)
    }
    free = [name for name in sample if not any(name in chosen for chosen in given.values())]
    roles = {role: found for role, found in usual_roles(free).items() if role not in ignored}
    if "terminal" in given:
        roles = {
            role: found for role, found in roles.items() if role != "discount" and (given["terminal"] or role != "done")
        }
    roles = {role: found for role, found in (roles | given).items() if found}
    if roles.get("environment", ("",))[0].lower() == "rank" and "episode" not in roles:
        del roles["environment"]  # without ids to tell apart, it may well be a score
    for role, (name, *_) in roles.items():
        if role != "action" and prod(sample[name].shape[1:]) != 1:
            raise DataError(
                f"{name!r} has several values a row, so it cannot be the {role}. Say --column {role}=NAME or "
                f"{role}=none."
            )
    return roles


def _is_readable(rows: Array) -> bool:
    return rows.dtype.kind in "biufUS" or (
        rows.dtype == object and rows.ndim == 1 and isinstance(first_value(rows), str | None)
    )


def _readable(columns: Mapping[str, Array], roles: Roles, has_cameras: bool) -> dict[str, Array]:
    """The columns of text or numbers. Any other is left out, unless the episodes are useless without it."""
    if odd := [name for name, rows in columns.items() if not _is_readable(rows)]:
        needed = {name for found in roles.values() for name in found}
        state = None if has_cameras else names.main_state(columns)
        if broken := [name for name in odd if name in needed or name == state]:
            raise DataError(
                f"{broken[0]!r} does not hold numbers of one shape. Repair it, or choose another with --column."
            )
        leave_out("array", odd, "not frames, text or numbers of one shape", warning=True)
    return {name: rows for name, rows in columns.items() if name not in odd}


def _check_observed(layout: Layout, found: Collection[str]) -> None:
    keys = {name for role in KEYS for name in layout.roles.get(role, ())}
    if not layout.cameras and not layout.shapes.keys() - keys:
        raise DataError(
            f"Found no frames or observations among: {listing(found, 30)}. Name the frames with --column frames=NAME."
        )


def _next_columns(layout: Layout, found: Collection[str]) -> dict[str, str]:
    """Each observation's `next_` column. They give a last state only if the cameras, or else the state, have one."""
    cameras, columns = layout.cameras, layout.shapes
    with_role = {name for chosen in layout.roles.values() for name in chosen}
    free = (name for name in found if name not in with_role and name not in cameras)
    pairs = {own: name for name in free if (own := _before_next(name, [*cameras, *columns]))}
    pairs = {own: name for own, name in pairs.items() if own not in with_role and (own in cameras or name in columns)}
    observed = cameras or [names.main_state(columns) or ""]
    return pairs if all(name in pairs for name in observed) else {}


def choose_layout(
    format: str,
    sample: Mapping[str, Array],
    options: FetchOptions,
    *,
    alignment: str | None = None,
    whole_episodes: bool = False,
    ignored_roles: Collection[str] = (),
    videos: Collection[str] = (),
    reset_rows: bool = False,
    done: str = "terminal",
    use_next: bool = True,
    float_frames: Collection[str] = (),
) -> Layout:
    """`sample` has the first rows of each column. The keywords are what the format itself says; options win."""
    framed, cameras = _cameras(sample, options, videos, float_frames)
    columns = {name: rows for name, rows in sample.items() if name not in framed}
    roles = _roles(columns, options, ignored_roles)
    columns = _readable(columns, roles, bool(cameras))
    stated = options.alignment or alignment
    layout = Layout(
        format=format,
        alignment=stated or ("from" if any(map(names.without_next, sample)) else "into"),
        guessed=not stated,
        roles=roles,
        cameras=tuple(cameras),
        shapes={name: rows.shape[1:] for name, rows in columns.items()},
        next_columns={},
        done=options.done or done,
        whole_episodes=whole_episodes,
        reset_rows=reset_rows,
    )
    _check_observed(layout, sample)
    layout = apply_conventions(layout, columns, options)
    if use_next and layout.alignment == "from":
        layout = replace(layout, next_columns=_next_columns(layout, sample))
    unused = [name for name in framed if name not in (*cameras, *layout.next_columns.values())]
    leave_out("array", [name for name in unused if not _before_next(name, cameras)], "not a chosen camera", False)
    leave_out("array", unused, "the last states are not taken from it here")
    return layout
