"""Keeping a function's torch modules in evaluation mode, so that no dropout is stored and no BatchNorm learns."""

import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import ref

import torch
from torch.nn import Module


class Evaluating:
    """Calls a function with its `modules` in evaluation mode, and any other that it turns out to call.

    Both are needed: a hook misses methods such as `encode`, and a function may load a module only when it is called.
    """

    def __init__(self, function: Callable[..., Any], modules: Iterable[Module]) -> None:
        self._function, self._modules = function, list(modules)
        self._modes: list[tuple[ref[Module], bool]] = []  # as they were found, with each parent before its children

    def _evaluate(self, module: Module) -> None:
        if module.training:
            self._modes += [(ref(part), part.training) for part in module.modules()]
            with suppress(NotImplementedError):  # an exported module has no modes
                module.eval()

    def __call__(self, batch: Any) -> Any:
        thread = threading.get_ident()

        def before_forward(module: Module, _: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                self._evaluate(module)

        for module in self._modules:
            self._evaluate(module)
        with torch.nn.modules.module.register_module_forward_pre_hook(before_forward), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*global hooks on modules")
            return self._function(batch)

    def restore(self) -> None:
        first: dict[int, tuple[Module, bool]] = {}
        for reference, mode in self._modes:
            if (module := reference()) is not None:
                first.setdefault(id(module), (module, mode))
        for module, mode in first.values():
            if module.training != mode:
                module.train(mode)
        for module, mode in first.values():  # `train` also sets the children, which may have been found first
            module.training = mode
        self._modes = []
