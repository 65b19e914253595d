"""Loading the user's function, and checking what it gives."""

import runpy
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch

from rl_prep.core.errors import OptionError, RlPrepError
from rl_prep.core.messages import listing
from rl_prep.core.options import as_path, dtype_name
from rl_prep.deriving.options import VALUE_TYPES
from rl_prep.deriving.values import converted
from rl_prep.loading.batcher import Batch

Function = Callable[[Batch], Any]


class FunctionError(RlPrepError):
    """The user's function failed. Unlike after an error in the data, the finished work is kept."""


def load_function(address: str) -> Function:
    """FILE.py:NAME. As under `python FILE.py`, the file can import its neighbours."""
    file, _, name = address.rpartition(":")
    if not (path := as_path("--function", file)).is_file():
        raise OptionError(f"There is no file {file}. Give --function as FILE.py:NAME.")
    if str(path.absolute().parent) not in sys.path:
        sys.path.append(str(path.absolute().parent))
    try:
        found = runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        raise OptionError(f"Running {file} failed with {type(error).__name__}: {error}") from error
    if not callable(function := found.get(name)):
        known = [key for key, value in found.items() if callable(value) and not key.startswith("_")]
        raise OptionError(f"{file} has no function {name!r}. It has: {listing(known, 20)}.")
    return cast(Function, function)


def _place(batch: Batch, sample: int) -> str:
    return f"episode {int(batch['episode'][sample])}, step {int(batch['step'][sample])}"


def _failure(problem: str) -> FunctionError:
    return FunctionError(
        f"The function {problem}. Put that right and run the same command. "
        "Finished work is kept unless the function changes."
    )


def _culprit(function: Function, batch: Batch) -> str:
    """The first sample that fails on its own, or else the whole batch."""
    for sample in range(len(batch["index"])):
        try:
            function({key: tensor[sample : sample + 1] for key, tensor in batch.items()})
        except Exception:
            return _place(batch, sample)
    return f"the batch from {_place(batch, 0)} to {_place(batch, -1)}"


def _checked(given: Any, key: str, places: Batch, dtype: str | None, like: torch.Tensor | None) -> torch.Tensor:
    size, under = len(places["index"]), f"under {key!r} " * bool(key)
    at = f"{under}for the batch from {_place(places, 0)}"
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        given = torch.tensor(given)
    if not isinstance(given, torch.Tensor) or dtype_name(given.dtype) not in VALUE_TYPES:
        kind = getattr(given, "dtype", type(given).__name__)
        raise _failure(f"gave {kind} {at}, but must give a tensor of one of the types {listing(VALUE_TYPES, 10)}")
    if given.shape[:1] != (size,) or not given.numel():
        raise _failure(f"gave the shape {list(given.shape)} {at}, but must give one value for each of its {size} rows")
    values, bad = converted(given, dtype)
    if like is not None and (values.shape[1:], values.dtype) != (like.shape[1:], like.dtype):
        was, now = (f"{dtype_name(tensor.dtype)} {list(tensor.shape[1:])}" for tensor in (like, values))
        raise _failure(f"gave rows of {now} {at}, after rows of {was}")
    if bad.any():
        wrong = f"NaN, infinity or a value that {dtype_name(values.dtype)} cannot hold"
        raise _failure(f"gave {wrong} {under}at {_place(places, int(bad.byte().argmax()))}")
    return values.to("cpu", copy=True)  # the function may fill the same tensor again


@torch.inference_mode()
def apply(function: Function, batch: Batch, dtype: str | None, like: Batch | None) -> Batch:
    """The function's values for a batch, on the CPU, with the keys, shapes and types of those in `like`.

    A lone tensor is under the key "".
    """
    places = {key: batch[key].clone() for key in ("index", "episode", "step")}  # the function may change its batch
    try:
        given = function(dict(batch))
    except RlPrepError:
        raise
    except Exception as error:
        raise _failure(f"raised {type(error).__name__} ({error}) at {_culprit(function, batch)}") from error
    at = f"for the batch from {_place(places, 0)}"
    if not isinstance(given, Mapping):
        given = {"": given}
    elif not given or not all(isinstance(key, str) and key.strip() for key in given):
        raise _failure(f"gave a dict with the keys {list(given)} {at}, but each must be a stream's name")
    if like is not None and given.keys() != like.keys():
        now, was = (listing(repr(key) if key else "a tensor" for key in own) for own in (given, like))
        raise _failure(f"gave {now} {at}, after {was}")
    return {key: _checked(given[key], key, places, dtype, like[key] if like else None) for key in like or given}
