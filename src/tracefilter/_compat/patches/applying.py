"""Puts the rows of the table in, and tells the user of those that this JAX does not allow."""

import contextlib
import inspect
import pkgutil
import threading
import warnings
from dataclasses import dataclass, field

from ..private import Missing, find, jax_version
from .rows import PATCHES, Feature, Patch


@dataclass
class _Status:
    """How one row fared."""

    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    obstacle: str | None = None  # why it is not in
    was_tried: bool = False
    was_told: bool = False


_lock = threading.RLock()
_statuses: dict[Patch, _Status] = {}
# Checks and calls ask again and again, so a feature whose rows are all in is remembered, with
# whether they were tried, until a row is taken out.
_complete: set[tuple[Feature, bool]] = set()


def prepare(feature: Feature) -> bool:
    """Put in the rows that a feature needs, and say whether all are in. No backend is started."""
    return _answer(feature, with_trials=False)


def confirm(feature: Feature) -> bool:
    """`prepare`, and run their trials too. Call it only when a program is about to run."""
    return _answer(feature, with_trials=True)


def require(feature: Feature, *, with_trials: bool = False) -> None:
    """For a feature that has no fall-back: raise a `RuntimeError` unless all its rows are in."""
    left_out = _settle(feature, with_trials)
    if left_out:
        obstacles = "; ".join(str(_statuses[patch].obstacle) for patch in left_out)
        raise RuntimeError(
            f"tracefilter cannot run {feature.value} on JAX {jax_version()}: {obstacles}. {_ADVICE}"
        )


def withdraw(feature: Feature) -> None:
    """Take out the rows that only this feature needs."""
    with _lock:
        for patch in PATCHES:
            status = _statuses.get(patch)
            if patch.features == (feature,) and status and not status.obstacle:
                _statuses.pop(patch).undo.close()
        _complete.clear()


_ADVICE = "Upgrade tracefilter, or use a JAX that it is tested with."


def _answer(feature: Feature, with_trials: bool) -> bool:
    left_out = _settle(feature, with_trials)
    if not left_out:
        return True
    with _lock:
        untold = [patch for patch in left_out if not _statuses[patch].was_told]
        for patch in untold:
            _statuses[patch].was_told = True
    if untold:  # This comes last, since a filter may turn the warning into an error.
        losses = " ".join(f"{_statuses[x].obstacle}, so {x.loss}." for x in untold)
        text = f"tracefilter does not work in full on JAX {jax_version()}: {losses} {_ADVICE}"
        warnings.warn_explicit(text, RuntimeWarning, "tracefilter", 0)  # No line is to blame.
    return False


def _settle(feature: Feature, with_trials: bool) -> list[Patch]:
    """The rows of a feature that are left out, once each has had its chance."""
    if (feature, with_trials) in _complete:
        return []
    left_out = []
    with _lock:
        for patch in PATCHES:
            if feature not in patch.features:
                continue
            if patch not in _statuses:
                _statuses[patch] = _put_in(patch)
            if with_trials:
                _try_once(patch, _statuses[patch])
            if _statuses[patch].obstacle:
                left_out.append(patch)
        if not left_out:
            _complete.add((feature, with_trials))
    return left_out


def _put_in(patch: Patch) -> _Status:
    for need in patch.needs:
        obstacle = _find_obstacle(need)
        if obstacle:
            return _Status(obstacle=obstacle)
    if patch.apply is None:
        return _Status()
    try:
        with contextlib.ExitStack() as undo:  # An error unwinds what has been changed so far.
            given = [pkgutil.resolve_name(path) for path in patch.given]
            pkgutil.resolve_name(patch.apply)(undo, *given)
            return _Status(undo.pop_all())
    except Exception as error:  # noqa: BLE001  A JAX that we do not know may raise anything.
        return _Status(obstacle=f"its patch for {patch.name} raised {_first_line(error)}")


def _find_obstacle(need: str) -> str | None:
    path, _, parameters = need.removesuffix(")").partition("(")
    found, name = find(path), path.replace(":", ".")
    if isinstance(found, Missing):
        return f"{name} is missing"
    if parameters:
        is_function = inspect.isfunction(found)
        if not is_function or ", ".join(inspect.signature(found).parameters) != parameters:
            return f"{name} has other parameters"
    return None


def _try_once(patch: Patch, status: _Status) -> None:
    if status.was_tried or status.obstacle or patch.trial is None:
        return
    try:
        pkgutil.resolve_name(patch.trial)()
    except Exception as error:  # noqa: BLE001  A JAX that we do not know may raise anything.
        status.obstacle = f"a trial of {patch.name} ended in {_first_line(error)}"
        status.undo.close()
        _complete.clear()
    status.was_tried = True


def _first_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__} ({text[:200]})"
