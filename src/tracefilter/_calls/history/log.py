"""The sizes that a function's calls returned, in a bounded memory.

A row is the memory of one call's flag, with its sizes behind it. The latest calls are all kept, and
ever fewer of the earlier ones, which is enough to know the usual range.
"""

import functools
import weakref
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from jax import Array

from ..._jax.calls.dispatch import read_status, unpack_int32

_RECENT = 256
_THINNED = 64  # rows at each stride
_STRIDES = (8, 64, 512)


class Table(NamedTuple):
    calls: np.ndarray  # their numbers, in order
    sizes: np.ndarray  # a row for each
    raised: np.ndarray  # whether each raised, so that it did not change the state


class Streak(NamedTuple):
    """The latest calls, all of which raised."""

    last: int = -2
    length: int = 0
    source: Hashable = None  # the input that the last was blamed on, and its contents
    repeats: int = 0  # how many of the latest had that same source


class Log:
    """The programs of one function share it, since JAX traces anew for each shape."""

    __slots__ = ("_latest", "_raised", "_recent", "_thinned", "count", "streak")

    def __init__(self) -> None:
        self.count = 0
        self.streak = Streak()
        self._latest: object = None
        self._recent = deque[bytes](maxlen=_RECENT)
        self._thinned = [deque[tuple[int, bytes]](maxlen=_THINNED) for _ in _STRIDES]
        self._raised = set[int]()

    def read(self, flag: Array, /) -> int:
        """Wait for the flag of a call, and keep its row. Every passing call pays for this."""
        row = read_status(flag)
        if flag is not self._latest:
            self._latest = flag
            self._recent.append(row)
            if not self.count % _STRIDES[0]:
                self._keep_for_long(row)
            self.count += 1
        number: int = unpack_int32(row)[0]
        return number

    def _keep_for_long(self, row: bytes) -> None:
        for stride, rows in zip(_STRIDES, self._thinned, strict=True):
            if self.count % stride:
                return
            rows.append((self.count, row))

    def note_raised(self, source: Hashable) -> None:
        """The latest call raised."""
        call, (last, length, earlier_source, repeats) = self.count - 1, self.streak
        if last != call - 1:
            length = repeats = 0
        repeats = repeats + 1 if source is not None and source == earlier_source else 1
        self.streak = Streak(call, length + 1, source, repeats)
        self._raised = (self._raised | {call}) & self._list_rows().keys()

    def tabulate(self, columns: slice) -> Table:
        rows = self._list_rows()
        calls = sorted(rows)
        sizes = [np.frombuffer(rows[call], np.float32)[1:][columns] for call in calls]
        raised = [call in self._raised for call in calls]
        return Table(np.array(calls), np.array(sizes), np.array(raised))

    def _list_rows(self) -> dict[int, bytes]:
        recent = list(self._recent)
        rows = dict(enumerate(recent, start=self.count - len(recent)))
        for thinned in self._thinned:
            rows.update(list(thinned))
        return rows


_logs: dict[int, tuple[object, dict[Hashable, Log]]] = {}


def find_log(fn: object, layout: Hashable) -> Log:
    """That of the programs of `fn` whose rows mean the same. It goes when the function does."""
    if id(fn) not in _logs:
        try:
            _logs[id(fn)] = weakref.ref(fn, functools.partial(_logs.pop, id(fn))), {}
        except TypeError:  # It is `None`, or cannot be held weakly.
            return Log()
    return _logs[id(fn)][1].setdefault(layout, Log())
