"""Doing something once the program has imported JAX, and not before.

JAX reads its environment variables on import, and a program may set them first.
"""

import contextlib
import copy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An action may import these, so it must not run while one of them is half imported.
_NEEDED = ("jax", "jaxtyping", "equinox", "tracefilter")


class WhenJaxIsImported:
    """It waits among Python's finders. If JAX is there already, `action` is called at once."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._depth = action, 0
        if "jax" in sys.modules:
            action()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if self._depth or name.partition(".")[0] not in _NEEDED:
            return None
        # Finders and loaders of the old kind, which lack these methods, are left to Python.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, *where) for x in later if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        if not (spec and spec.loader and hasattr(spec.loader, "exec_module")):
            return None
        load = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self._depth += 1
            try:
                load(module)
            finally:
                self._depth -= 1
            if not self._depth and "jax" in sys.modules and self in sys.meta_path:
                self.cancel()
                self._action()

        spec.loader = copy.copy(spec.loader)  # One loader may serve many modules.
        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
