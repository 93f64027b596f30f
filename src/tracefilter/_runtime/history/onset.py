"""When the sizes left their usual range for good, if they did.

A false beginning sends the user to a healthy batch, so the bar is high. Whether there is one is
judged by the largest leaf of each call, because a small leaf may rise by any factor in a warm-up.
"""

import math
from typing import NamedTuple

import numpy as np

_FAR = math.log(30)  # above the usual range, at the last call
_VERY_FAR = math.log(1e4)  # if that range is hardly known, or the size has settled since
_FROM_THE_START = math.log(1e6)
_JUMP = math.log(30)
_CALM_CALLS = 8  # that make a usual range
_WINDOW = 32  # the calls before the rise that count as usual
_SETTLED_CALLS = 16


class Onset(NamedTuple):
    column: int
    calls: np.ndarray  # those in which that leaf had a size
    sizes: np.ndarray
    first: int  # the position among them of the first that is out of the usual range
    usual: float | None  # `None` if it grew from the start
    factor: float | None  # in each call, or `None` if it jumped


class _Departure(NamedTuple):
    first: int
    usual: float  # This and the edge are logarithms.
    edge: float
    calm: int  # how many calls came before


def find_onset(calls: np.ndarray, sizes: np.ndarray) -> Onset | None:
    """`sizes` has a row for each call that changed the state, and a column for each leaf."""
    is_whole = np.isfinite(sizes).all(axis=1)  # A scaled gradient overflows now and then.
    calls, sizes = calls[is_whole], sizes[is_whole].astype(float)
    if not sizes.size or not _is_in_trouble(*_take_logarithms(calls, sizes.max(axis=1))):
        return None
    candidates = []
    for column in range(sizes.shape[1]):
        own_calls, logs = _take_logarithms(calls, sizes[:, column])
        departure = _find_departure(own_calls, logs)
        if departure and own_calls[-1] == calls[-1] and _is_far(own_calls, logs, departure):
            excess = logs[departure.first] - departure.usual
            onset = _describe(column, own_calls, logs, departure)
            candidates.append((own_calls[onset.first], -excess, column, onset))
    return min(candidates)[-1] if candidates else None


def _take_logarithms(calls: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return calls[sizes > 0], np.log(sizes[sizes > 0])


def _is_in_trouble(calls: np.ndarray, logs: np.ndarray) -> bool:
    departure = _find_departure(calls, logs)
    if departure is None or not _is_far(calls, logs, departure):
        return False
    # Gradients shrink as a model learns, so a return to their early size is no trouble.
    before = logs[: departure.first]
    return bool(logs[-1] > max(np.quantile(before, 0.9), np.median(before[:3])) + math.log(3))


def _find_departure(calls: np.ndarray, logs: np.ndarray) -> _Departure | None:
    if len(logs) < 2:
        return None
    # The rise begins near the point that lies furthest below a line through both ends.
    slope = max(0, (logs[-1] - np.quantile(logs, 0.1)) / (calls[-1] - calls[0]))
    knee = int(np.argmin(logs[:-1] - slope * calls[:-1]))
    window = logs[max(0, knee + 1 - _WINDOW) : knee + 1]
    usual = float(np.median(window))
    edge = usual + max(math.log(2), 6 * float(np.median(np.abs(window - usual))))
    [within] = np.nonzero(logs <= edge)
    first = int(within[-1]) + 1
    if first == len(logs):
        return None
    # In a long calm the knee may be an early dip, so the range is that just before the rise.
    window = logs[max(0, first - _WINDOW) : first]
    calm = int(calls[first - 1] - calls[0]) + 1
    return _Departure(first, float(np.median(window)), max(edge, float(window.max())), calm)


def _is_far(calls: np.ndarray, logs: np.ndarray, departure: _Departure) -> bool:
    excess, since = logs[-1] - departure.edge, logs[departure.first :]
    if departure.calm < _CALM_CALLS:
        return bool(excess >= (_VERY_FAR if _jumps(calls, logs, departure) else _FROM_THE_START))
    has_settled = len(since) > _SETTLED_CALLS and since[-1] - since[len(since) // 2] < excess / 4
    return bool(excess >= (_VERY_FAR if has_settled else _FAR))


def _jumps(calls: np.ndarray, logs: np.ndarray, departure: _Departure) -> bool:
    first = departure.first
    step = (logs[first] - logs[first - 1]) / (calls[first] - calls[first - 1])
    return bool(first > 1 and step >= _JUMP)  # With one call before it, every step may be alike.


def _describe(column: int, calls: np.ndarray, logs: np.ndarray, departure: _Departure) -> Onset:
    first, sizes, usual = departure.first, np.exp(logs), math.exp(departure.usual)
    # The calls just before a jump may have been a little high by chance.
    for position in range(first, min(first + 3, len(logs))):
        is_near = logs[position - 1] < departure.edge + math.log(2)
        if is_near and _jumps(calls, logs, departure._replace(first=position)):
            return Onset(column, calls, sizes, position, usual, None)
    factor = math.exp((logs[-1] - logs[first - 1]) / (calls[-1] - calls[first - 1]))
    if departure.calm < _CALM_CALLS:
        return Onset(column, calls, sizes, 0, None, factor)
    return Onset(column, calls, sizes, first, usual, factor)
