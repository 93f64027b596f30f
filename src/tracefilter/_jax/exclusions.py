"""Our entries in the list of paths that JAX removes from tracebacks."""

import importlib
import warnings
from collections.abc import Iterable


class _Ours(str):
    """Tells our entry from an equal one that another library added."""


def publish(paths: Iterable[str]) -> None:
    """Make `paths` our entries, and leave everyone else's alone."""
    # Edited in place: JAX's `register_exclusion` also fills a C++ list that cannot be undone.
    try:
        entries = importlib.import_module("jax._src.traceback_util")._exclude_paths
    except (ImportError, AttributeError):
        entries = None
    if not isinstance(entries, list):
        _warn_once()
        return
    wanted = dict.fromkeys(paths)
    for position, entry in reversed(list(enumerate(entries))):
        if isinstance(entry, _Ours) and entry not in wanted:
            del entries[position]
    present = {entry for entry in entries if isinstance(entry, _Ours)}
    entries.extend(_Ours(path) for path in wanted if path not in present)


_warned = False


def _warn_once() -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            "This JAX has no jax._src.traceback_util._exclude_paths, so stock tracebacks keep "
            "the registered frames. What tracefilter draws is still filtered.",
            RuntimeWarning,
            stacklevel=2,
        )
