"""`tracefilter.jit`, whose calls need not wait for their checks."""

import functools
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import jax

from .._compat.calls.dispatch import outside_any_trace
from .._frames.trimming import without_ours
from .._report.errors import tidy
from .._trees.leaves import PyTree
from . import pending
from .stages import Traced
from .wrappers import Function, wrap

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")


@overload
def jit(fn: Callable[P, R], *, wait: bool = True, **options: Any) -> "Jitted[P, R]": ...
@overload
def jit(*, wait: bool = True, **options: Any) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
def jit(fn: Function | None = None, *, wait: bool = True, **options: Any) -> object:
    """`jax.jit` that need not wait for its checks.

    Checks give the same report under any jit. Use this one for `wait=False`. It warns if `fn`
    changes a module in place, which only `nnx.jit` can do.

    Args:
        fn: The function to compile. Leave it out to get a decorator.
        wait: If false, a call does not block, and its failure is raised by a later call or by
            `tracefilter.wait()`. A call that donates still waits if the structure of its output
            does not show which result replaces which argument.
        **options: The options of `jax.jit`, such as `static_argnums` or `donate_argnums`.

    Returns:
        The compiled function. Like JAX's it has `trace`, `lower`, `eval_shape` and `clear_cache`,
        and it can be a method.

    Example:
        >>> import jax.numpy as jnp, tracefilter
        >>> @tracefilter.jit
        ... def log(x):
        ...     return tracefilter.raise_if(jnp.log(x), tracefilter.nonfinite)
        >>> try:
        ...     log(-1.0)
        ... except tracefilter.CheckError as error:
        ...     print(error.report.origin.primitive)
        log
    """
    if fn is None:
        return functools.partial(jit, wait=wait, **options)
    return Jitted(fn, functools.partial(wrap, fn), wait, options)


class Jitted(Generic[P, R]):
    """`traceable(waits=...)` gives the function for JAX to trace, which stands for `fn`."""

    __slots__ = ("__dict__", "__weakref__", "_fn", "_inner", "_outermost", "_wait")

    def __init__(
        self,
        fn: Callable[P, R],
        traceable: Callable[..., Function],
        wait: bool,
        options: dict[str, Any],
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._wait = fn, wait
        # Inside another trace, it is for the outermost jit to say whether a call waits.
        self._inner: Any = jax.jit(traceable(waits=True), **options)
        self._outermost: Any = self._inner if wait else jax.jit(traceable(waits=False), **options)

    @overload
    def __get__(
        self: Callable[Concatenate[T, Q], R], instance: T, owner: type | None = None
    ) -> "Jitted[Q, R]": ...
    @overload  # for static and class methods
    def __get__(self, instance: object, owner: type | None = None) -> "Jitted[..., R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        output: R
        try:
            if (pending.calls or not self._wait) and outside_any_trace():
                pending.finish_earlier()
                output = self._outermost(*args, **kwargs)
            else:
                output = self._inner(*args, **kwargs)
        except Exception as error:
            error.__traceback__ = without_ours(error.__traceback__)
            tidy(error)
            raise
        return output

    def trace(self, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Traced | Traced:
        """As `jax.jit`'s."""
        plain: jax.stages.Traced = self._inner.trace(*args, **kwargs)
        return plain if self._wait else Traced(plain, self._outermost.trace(*args, **kwargs).lower)

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        """As `jax.jit`'s."""
        lowered: jax.stages.Lowered = self._outermost.lower(*args, **kwargs)
        return lowered

    def eval_shape(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """The shapes and dtypes of the output. Nothing is run."""
        return self._inner.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget what has been traced and compiled."""
        self._inner.clear_cache()
        self._outermost.clear_cache()
