"""Names for the types that JAX leaves unnamed, or names differently in each version."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from jax import Array
from jax.interpreters.mlir import LoweringRuleContext

AnyJaxpr: TypeAlias = Any  # a `Jaxpr` or a `ClosedJaxpr`, which JAX 0.12 merges
Aval: TypeAlias = Any  # an abstract value: the type of an array, a Ref or a token
Context: TypeAlias = LoweringRuleContext
IrValue: TypeAlias = Any  # a value in the lowered program
Rule: TypeAlias = Callable[..., Any]  # its signature is that of the primitive which it serves
Values: TypeAlias = list[Array]  # the operands or the results of an equation

Axis: TypeAlias = Any  # the axis of a vmap
Dims: TypeAlias = Sequence[int | None]  # where each value has that axis, if it has it
Batched: TypeAlias = tuple[Values, Dims]
AxisNames: TypeAlias = tuple[Hashable, ...]  # of a mesh

# A running program raises a RuntimeError, or a ValueError once jit's C++ dispatch is in use.
XLA_ERRORS = (RuntimeError, ValueError)
