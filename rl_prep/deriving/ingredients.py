"""What a function is made of: its code, and all the code, values and weights that it refers to.

The walk cannot see a file that the function reads when it is called, and it does see state that has no bearing on the
values. So an equal hash is still checked by samples, and another hash only costs computing all the values again.
"""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from rl_prep.core.arrays import as_bytes

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parent.parent) + "/",
    "<frozen ",
)


def _is_library(module: ModuleType | None) -> bool:
    """A script's or a notebook's module may have no file, or not be listed at all."""
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    return name in sys.builtin_module_names or file.startswith(_LIBRARIES)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _imported_source(name: str) -> bytes:
    """That of the user's module which a function imports only when it is called."""
    path = None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return b""
        path = list(spec.submodule_search_locations or ())
    return Path(spec.origin).read_bytes() if spec and spec.origin and not spec.origin.startswith(_LIBRARIES) else b""


def _function_parts(function: FunctionType) -> list[Any]:
    is_library = function.__code__.co_filename.startswith(_LIBRARIES)
    if is_library and hasattr(function, "__wrapped__"):  # a decorator, which may hold ids and caches
        return [function.__code__, function.__wrapped__]
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            parts.append(cell.cell_contents)
    if is_library:
        return parts
    used = [(step.opname, step.argval) for step in _instructions(function.__code__) if step.opcode in dis.hasname]
    parts += [function.__globals__.get(name) for operation, name in used if operation in ("LOAD_GLOBAL", "LOAD_NAME")]
    parts += [_imported_source(name) for operation, name in used if operation == "IMPORT_NAME"]
    modules = set()
    for part in parts:  # the list grows, so that `package.module.name` is followed to its end
        if isinstance(part, ModuleType) and not _is_library(part) and part not in modules:
            modules.add(part)
            parts.extend(vars(part).get(name) for _, name in used)
    return parts


def _parts(value: Any) -> list[Any]:
    """Line numbers and comments are no part of code, and the mode is no part of a module."""
    if str(type(value).__module__).startswith("torch._dynamo"):  # torch.compile's state differs in each process
        return list(value.children()) if isinstance(value, torch.nn.Module) else []
    match value:
        case torch.Tensor():
            with suppress(Exception):  # sparse and quantized tensors have no plain bytes
                flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
                return [str(value.dtype), *value.shape, xxhash.xxh3_128_digest(flat.numpy().data)]
            return [repr(value)]
        case np.ndarray() if not value.dtype.hasobject:
            data = as_bytes(value)
            return [str(value.dtype), *value.shape, xxhash.xxh3_128_digest(data)]
        case torch.nn.Module():
            own = {name: part for name, part in vars(value).items() if name != "training"}
            return [type(value), own, *value.parameters(False), *value.buffers(False), *value.children()]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            return _function_parts(value)
        case ModuleType():
            return [value.__name__]
        case type() if _is_library(sys.modules.get(value.__module__)):
            return [value.__module__, value.__qualname__]
        case type():
            return [*value.__bases__, {name: part for name, part in vars(value).items() if name != "__firstlineno__"}]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case set() | frozenset():
            return sorted(value, key=repr)
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    with suppress(Exception):  # such as an open file, a lock or a generator
        if not isinstance(recipe := value.__reduce_ex__(4), str):
            return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
        return [recipe, getattr(value, "__wrapped__", None)]
    return [type(value), getattr(value, "__dict__", None)]


def ingredients(function: object) -> tuple[str, list[torch.nn.Module]]:
    """A hash that is the same in another process, and the modules among them."""
    state, waiting = xxhash.xxh3_128(), [function]
    seen: dict[int, tuple[int, object]] = {}  # it keeps each alive, so that no id is given out twice
    while waiting:
        if type(value := waiting.pop()) in _PLAIN:
            state.update(f"{value!r},".encode())
        elif id(value) in seen:
            state.update(f"@{seen[id(value)][0]},".encode())
        else:
            parts = _parts(value)
            state.update(f"{type(value).__name__}({len(parts)}),".encode())
            if type(value) is not tuple:  # whether equal tuples are one object depends on how the code was loaded
                seen[id(value)] = len(seen), value
            waiting += parts
    return state.hexdigest(), [value for _, value in seen.values() if isinstance(value, torch.nn.Module)]
