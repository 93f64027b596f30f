"""Code in two forms: a quick one for the CPU, and a plain one for every other device.

The device is known only when the program is lowered, so this is a primitive. The CPU's forms use
conditionals, each of which would make a GPU wait for the host.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ..._compat.jaxprs import keeping_64_bits
from ..._compat.lowering import device_count
from ..._compat.rules import define_batching
from ..._compat.types import Aval, Axis, Batched, Context, Dims, IrValue, Values

_either_p = Primitive("tracefilter_either_form")
_either_p.multiple_results = True


@dataclass(frozen=True, repr=False)
class Forms:
    """Two functions with equal results, which have the types of the first `results` operands."""

    cpu: Callable[..., Values]
    plain: Callable[..., Values]
    results: int = 1
    one_device: bool = False  # whether the CPU's form would move data between several

    def __call__(self, *args: Array) -> Values:
        return list(_either_p.bind(*args, forms=self))

    def __repr__(self) -> str:
        return getattr(self.plain, "__name__", "forms")


def _lower(ctx: Context, *args: IrValue, forms: Forms) -> IrValue:
    cpu = tuple(ctx.module_context.platforms) == ("cpu",)
    quick = cpu and (device_count(ctx) == 1 or not forms.one_device)
    with keeping_64_bits(ctx.avals_in):
        return mlir.lower_fun(forms.cpu if quick else forms.plain)(ctx, *args)


def _abstract(*avals: Aval, forms: Forms) -> list[Aval]:
    return [aval.update(weak_type=False) for aval in avals[: forms.results]]


def _batch(axis: Axis, args: Values, dims: Dims, *, forms: Forms) -> Batched:
    return jax.vmap(forms.plain, tuple(dims), axis_size=axis.size)(*args), [0] * forms.results


_either_p.def_impl(lambda *args, forms: forms.plain(*args))
_either_p.def_abstract_eval(_abstract)
define_batching(_either_p, _batch)
mlir.register_lowering(_either_p, _lower)
