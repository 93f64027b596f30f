"""What must be in place before an error is raised, for it to be drawn at its best."""

import contextlib
import logging
import threading
from types import TracebackType

from .._compat import patches
from .._compat.frames import CALLBACK_LOGGER
from .._compat.patches import Feature
from .._guard import surviving
from .._libraries import error_if
from .importing import WhenJaxIsImported

_lock = threading.RLock()
_listeners = 0
_undo = contextlib.ExitStack()


def listen() -> contextlib.ExitStack:
    """It lasts until every result of this function has been closed."""
    global _listeners
    with _lock:
        _listeners += 1
        if _listeners == 1:
            logger = logging.getLogger(CALLBACK_LOGGER)
            logger.addFilter(_is_news)
            _undo.callback(logger.removeFilter, _is_news)
            _undo.callback(patches.withdraw, Feature.DIAGNOSES)
            _undo.callback(WhenJaxIsImported(_patch_jax).cancel)
    mine = contextlib.ExitStack()
    mine.callback(_stop)
    return mine


def _patch_jax() -> None:
    # If a filter turned its warning into an error, that would end an import or pytest's own hook.
    with contextlib.suppress(RuntimeWarning):
        patches.prepare(Feature.DIAGNOSES)


def _stop() -> None:
    global _listeners
    with _lock:
        _listeners -= 1
        if not _listeners:
            _undo.close()


def _is_news(record: logging.LogRecord) -> bool:
    """JAX logs the failure of an `eqx.error_if` with a long traceback, and then raises it."""
    return not (record.exc_info and error_if.is_callback_error(record.exc_info[1]))


def diagnose_early(exc: BaseException, traceback: TracebackType) -> None:
    with surviving("reading the frames that JAX removes"):
        from .._diagnoses import table

        table.diagnose_early(exc, traceback)
