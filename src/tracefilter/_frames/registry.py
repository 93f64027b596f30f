"""The paths whose frames are hidden, and the switch that shows them again.

An exclusion is a registered file or directory. Hiding is on unless `show_in_tracebacks` or the
environment turns it off, and while it is on JAX's own filter is given the exclusions too. A file
is a library's if it lies in an exclusion or in one of the packages of `JAX_STACK`.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from os.path import realpath

from .. import _config
from .._compat.patches.tracebacks import exclude_from_tracebacks
from .._libraries.catalogue import JAX_STACK
from .targets import Target, find, locate, spellings

# Decorators from these sit between the frames of the JAX stack.
_PLUMBING = (
    "contextlib",
    "functools",
    "multipledispatch",
    "plum",
    "wrapt",
    "beartype",
    "typeguard",
)

_lock = threading.RLock()
_registered: dict[str, set[str]] = {}  # resolved path -> its spellings
_hiding = True


def register_exclusion(target: Target) -> None:
    """Hide the frames of one file, directory or package, without touching the switch.

    The registration applies at once while hiding is on, which is the default. It covers what
    tracefilter draws, and errors that pass through a JAX transformation or an `api_boundary`.

    Args:
        target: A path, a module, or an importable name, which is found without importing it. A
            string that is both a name and a relative path is taken as the name.

    Raises:
        ValueError: If the target does not exist or has no source file.
        TypeError: If the target is not a string, a path or a module.

    Example:
        >>> import json, tracefilter
        >>> tracefilter.register_exclusion("json")
        >>> try:
        ...     json.loads("{")
        ... except ValueError as error:
        ...     text = tracefilter.format_exception(error)
        >>> "frames hidden in json" in text
        True
        >>> tracefilter.unregister_exclusion("json")
    """
    paths = locate(target)
    with _lock:
        _switch(_hiding, paths)


def unregister_exclusion(target: Target) -> None:
    """Undo `register_exclusion`, however often the target was registered.

    A target that exists but is not registered is left alone. Paths that JAX or another library put
    on JAX's own list stay there.

    Args:
        target: A path, a module or an importable name. A registered path may have been deleted.

    Raises:
        ValueError: If the target is not registered, and does not exist or has no source file.
        TypeError: If the target is not a string, a path or a module.

    Example:
        >>> import tracefilter
        >>> before = tracefilter.exclusions()
        >>> tracefilter.register_exclusion("json")
        >>> tracefilter.unregister_exclusion("json")
        >>> tracefilter.exclusions() == before
        True
    """
    with _lock:
        try:
            paths = locate(target)
        except ValueError:
            # It may have been deleted since it was registered.
            if not isinstance(target, str | os.PathLike) or realpath(target) not in _registered:
                raise
            paths = [os.fspath(target)]
        _remove(map(realpath, paths))


def exclusions() -> tuple[str, ...]:
    """List the registered paths, whether hiding is on or off.

    Returns:
        The absolute paths, with symlinks resolved, in the order of registration.

    Example:
        >>> import tracefilter
        >>> with tracefilter.hide_in_tracebacks("json"):
        ...     tracefilter.exclusions()[-1]
        '...json'
    """
    with _lock:
        return tuple(_registered)


def hide_in_tracebacks(*targets: Target) -> contextlib.AbstractContextManager[None]:
    """Take library frames out of tracebacks: register the targets, and turn hiding on.

    JAX then removes those frames from errors that pass through `jit`, `grad`, `vmap` and its other
    transformations. The call starts no backend and installs no hook, so a library can make it at
    import, as `hide_in_tracebacks(__name__)`. The state is shared by all threads, and
    `TRACEFILTER_FILTERING=off` overrides it.

    Args:
        *targets: Paths, modules or importable names. With none, the installed packages of the JAX
            stack are registered: JAX, Equinox, Flax, Optax, Diffrax and others.

    Returns:
        A context manager, which may be ignored. Leaving its `with` statement puts the switch back
        and removes the registrations that this call added.

    Raises:
        ValueError: If a target does not exist or has no source file. Nothing is changed.
        TypeError: If a target is not a string, a path or a module. Nothing is changed.

    Example:
        >>> import json, traceback, jax, tracefilter
        >>> @jax.jit
        ... def scale(x):
        ...     return x * json.loads("{")
        >>> with tracefilter.hide_in_tracebacks("json"):
        ...     try:
        ...         scale(1.0)
        ...     except ValueError as error:
        ...         print([frame.name for frame in traceback.extract_tb(error.__traceback__)])
        ['<module>', 'scale']
    """
    paths = [path for target in targets for path in locate(target)]
    return _switch(True, paths if targets else _installed(JAX_STACK))


def show_in_tracebacks() -> contextlib.AbstractContextManager[None]:
    """Turn hiding off, and keep the registrations for when it is turned on again.

    JAX still removes the frames on its own list, unless `JAX_TRACEBACK_FILTERING=off` is set.

    Returns:
        A context manager, which may be ignored. Leaving its `with` statement puts the switch back.

    Example:
        >>> import jax, tracefilter
        >>> try:
        ...     jax.tree.map(lambda count: 1 / count, [0])
        ... except ZeroDivisionError as caught:
        ...     error = caught
        >>> "tree_util.py" in tracefilter.format_exception(error)
        False
        >>> with tracefilter.show_in_tracebacks():
        ...     "tree_util.py" in tracefilter.format_exception(error)
        True
    """
    return _switch(False, [])


def hiding() -> bool:
    """Whether library frames are to be left out now."""
    return _hiding and _config.filtering()


def is_library(filename: str) -> bool:
    """Whether a file is registered or in the JAX stack, whatever the switch says."""
    return _matcher(filename)


def library_of(filename: str) -> str | None:
    """The name of the package of the JAX stack, or of the registered path, that holds a file."""
    return _library_of(filename, exclusions())


def is_jaxs(filename: str) -> bool:
    """Whether a file is JAX's, or one whose frames stand among JAX's, as tracefilter's do."""
    return is_library(filename) and library_of(filename) in ("jax", "jaxlib", "tracefilter", None)


@functools.lru_cache(maxsize=4096)
def _library_of(filename: str, registered: tuple[str, ...]) -> str | None:
    path = realpath(filename) + os.sep
    roots = [x for x in (*_always_library(), *registered) if path.startswith(x + os.sep)]
    name = os.path.basename(max(roots, key=len, default="")).removesuffix(".py")
    return name if name and name not in _PLUMBING else None


@dataclass(frozen=True)
class _Undo(contextlib.AbstractContextManager[None]):
    hiding: bool
    added: list[str]

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exc_info: object) -> None:
        global _hiding
        with _lock:
            _hiding = self.hiding
            _remove(self.added)

    def _ipython_display_(self) -> None:
        """Show nothing when the call ends a notebook cell."""


def _switch(on: bool, paths: list[str]) -> _Undo:
    """Register `paths` and set the switch."""
    global _hiding
    with _lock:
        undo = _Undo(_hiding, [real for real in map(realpath, paths) if real not in _registered])
        for path in paths:
            _registered.setdefault(realpath(path), set()).update(spellings(path))
        _hiding = on
        _apply()
    return undo


def _remove(resolved: Iterable[str]) -> None:
    for path in resolved:
        _registered.pop(path, None)
    _apply()


def _installed(names: Iterable[str]) -> list[str]:
    return [path for name in names for path in find(name)]


@functools.cache
def _always_library() -> frozenset[str]:
    return frozenset().union(*map(spellings, _installed(JAX_STACK + _PLUMBING)))


def _new_matcher(paths: frozenset[str]) -> Callable[[str], bool]:
    @functools.cache
    def roots() -> tuple[str, ...]:
        return tuple(os.path.join(path, "") for path in paths | _always_library())

    resolve_folder = functools.lru_cache(maxsize=1024)(realpath)

    @functools.lru_cache(maxsize=4096)
    def matches(filename: str) -> bool:
        if filename.startswith("<"):
            return filename.startswith("<frozen ")
        spelt = os.path.abspath(filename)
        if (spelt + os.sep).startswith(roots()):
            return True
        folder, _, name = spelt.rpartition(os.sep)
        link = os.path.islink(spelt)
        real = realpath(spelt) if link else resolve_folder(folder + os.sep) + os.sep + name
        return (real + os.sep).startswith(roots())

    return matches


# Replaced whole on each change, so readers need no lock and see no stale answer.
_matcher = _new_matcher(frozenset())


def _apply() -> None:
    global _matcher
    paths = frozenset[str]().union(*_registered.values())
    _matcher = _new_matcher(paths)
    exclude_from_tracebacks(sorted(paths) if _hiding and _config.filtering_for_jax() else [])
