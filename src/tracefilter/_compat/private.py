"""The only way in which tracefilter reaches a private name of JAX's. This does not import JAX.

A later JAX may lack any of them, and that must cost only what needs the name. So a name that is
missing gets a stand-in, which matches nothing and raises if it is used. Where matching nothing
would go wrong in silence, the name is also among the `needs` of a row in `patches/rows.py`.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn


class Missing:
    """Stands for a function, a class or a primitive that this JAX does not have."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __instancecheck__(self, value: object) -> bool:
        return False

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(self._complaint())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._complaint())

    def _complaint(self) -> str:
        name = self._path.replace(":", ".")
        return f"tracefilter needs {name} for this, and JAX {jax_version()} does not have it."


def find(path: str) -> Any:
    """The object at a path such as `"jax._src.core:pvary_p"`, or else a `Missing`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Missing(path)


def replace(undo: contextlib.ExitStack, path: str, wrap: Callable[[Any], object]) -> None:
    """Put `wrap(original)` at `path` until `undo` is closed."""
    module, _, attributes = path.partition(":")
    holder, _, name = attributes.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    original = getattr(owner, name)
    replacement = wrap(original)

    def put_back() -> None:
        if getattr(owner, name) is replacement:  # Or we would remove another library's patch.
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    undo.callback(put_back)


def jax_version() -> str:
    return str(sys.modules["jax"].__version__)
