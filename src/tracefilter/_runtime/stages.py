"""JAX's stages for our jits, which hide how those wrap the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from .filtered import unpack_output

_ABOUT_OUTPUTS = ("out_info", "output_shardings", "output_formats")


@dataclass(frozen=True)
class Traced:
    """A function that need not wait. Only what is lowered has the marker that says so."""

    _plain: Any
    lower: Callable[..., jax.stages.Lowered]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._plain(*args, **kwargs)


@dataclass(frozen=True)
class _Stage:
    """A stage of `filter_jit`, which takes and describes what is unpacked."""

    _stage: Any
    _through: Callable[..., Any]  # calls its first argument with the others packed

    def __getattr__(self, name: str) -> Any:
        if name == "out_tree":
            return jax.tree.structure(self.out_info)
        value = getattr(object.__getattribute__(self, "_stage"), name)
        return unpack_output(value) if name in _ABOUT_OUTPUTS else value


class Compiled(_Stage):
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._through(self._stage, *args, **kwargs)


class Lowered(_Stage):
    def compile(self, *args: object, **kwargs: object) -> Compiled:
        return Compiled(self._stage.compile(*args, **kwargs), self._through)
