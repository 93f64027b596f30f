"""Lowering our primitives as JAX functions."""

import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from . import patches, private
from .jaxprs import keeping_64_bits
from .patches import Feature
from .types import Context, IrValue, Rule

_callback_sharding = private.find("jax._src.callback:_callback_op_sharding")
_with_sharding = private.find("jax._src.interpreters.mlir:wrap_with_sharding_op")
_SdyArray = private.find("jax._src.sharding_impls:SdyArray")
_SdyArrayList = private.find("jax._src.sharding_impls:SdyArrayList")
_SdyDim = private.find("jax._src.sharding_impls:SdyDim")
_GSPMD_REPLICATED = private.find("jax._src.sharding_impls:replicated_hlo_sharding")


def device_count(ctx: Context) -> int:
    """How many devices run the program. Inside a `shard_map` it is 0."""
    return getattr(ctx.module_context.axis_context, "num_devices", 0)


def on_first_device(ctx: Context) -> IrValue:
    """The sharding of a callback that runs once, in the terms of the partitioner in use."""
    return _callback_sharding(ctx.module_context.axis_context, None, [])


def define_lowering(primitive: Primitive, rule: Rule) -> None:
    """Lower each use of `primitive` anew, since the rule may depend on where it stands."""
    mlir.register_lowering(primitive, rule, cacheable=False)


def chained(fn: Rule) -> Rule:
    """A rule for `fn`, which takes and returns a boolean first, and gets it from its last use.

    XLA orders only what depends on each other. The chain starts anew, at True, in each body.
    """
    boolean = ShapedArray((), np.bool_)

    def lower(ctx: Context, *args: object, **params: object) -> object:
        known = ctx.module_context.cached_primitive_lowerings
        block = mlir.ir.InsertionPoint.current.block
        last = known[block] if block in known else mlir.ir_constant(np.True_)
        wider = ctx.replace(avals_in=[boolean, *ctx.avals_in], avals_out=[boolean, *ctx.avals_out])
        with keeping_64_bits(ctx.avals_in):
            known[block], *results = mlir.lower_fun(fn)(wider, last, *args, **params)
        return results

    return lower


_replicated_p = Primitive("tracefilter_replicated")
_replicated_p.def_impl(lambda x: x)
_replicated_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_replicated_p)


def replicated(x: Array) -> Array:
    """`x`, whole on every device of the program, whatever its mesh."""
    x = _replicated_p.bind(x)
    return x


def _lower_replicated(ctx: Context, x: IrValue) -> list[IrValue]:
    if device_count(ctx) <= 1 or not patches.prepare(Feature.SEVERAL_DEVICES):
        return [x]
    [aval] = ctx.avals_in
    whole = (_SdyDim(axes=(), is_open=False),) * aval.ndim
    sharding = _SdyArray(mesh_shape=(), dim_shardings=whole)
    if not isinstance(on_first_device(ctx), _SdyArrayList):  # JAX 0.10 has GSPMD.
        sharding = _GSPMD_REPLICATED.to_proto()
    return [_with_sharding(ctx, x, aval, sharding)]


mlir.register_lowering(_replicated_p, _lower_replicated)
