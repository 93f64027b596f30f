"""Signs in the flow of data that the structure of an output misleads about what is state."""

from jax import lax

from ..._compat import provenance
from ..._compat.primitives import named
from ..._compat.types import AnyJaxpr
from ..._interpret.ours import check_p
from ..._interpret.walk import primitives_of
from ..._origin.replay.graph import Graph, Input, Operation, Output, Source, ancestors
from .pairing import Pairs

_KEEPING = named("add add_any concatenate convert_element_type copy reshape select_n squeeze")


def casts_doubt(jaxpr: AnyJaxpr, pairs: Pairs, certain: set[int]) -> bool:
    """`certain` holds the inputs that are known to be state, as a donated one is."""
    graph = Graph(jaxpr)
    checks = [op for op in graph.operations if check_p in primitives_of(op.at.eqn)]
    differentiated = [op for op in graph.operations if _is_differentiated(op)]
    early = {*checks, *differentiated}
    early |= ancestors(x for op in early for x in op.operands)
    parameters = {x for op in early for x in op.operands}  # and data, but no optimizer's state
    after_gradients = _list_after_gradients(graph)
    replaced = set(pairs.values())
    for position, result in enumerate(graph.outputs):
        kept, source = _find_kept_inputs(result), pairs.get(position)
        if source is None:
            if result.shape and kept - replaced:  # It is state in another shape.
                return True
            continue
        # A gradient or an update has the structure of the parameters, and is none of them.
        is_of_gradients = isinstance(result, Output) and result.operation in after_gradients
        is_parameter = graph.inputs[source] in parameters
        if is_of_gradients and is_parameter and not (source in certain or source in kept):
            return True
    return False


def _is_differentiated(op: Operation) -> bool:
    return any(provenance.is_differentiated(outer.at.eqn) for outer in op.lineage())


def _list_after_gradients(graph: Graph) -> set[Operation]:
    found = set[Operation]()
    for op in graph.operations:
        makers = [x.operation for x in op.operands if isinstance(x, Output)]
        if op.phase == "backward" or not found.isdisjoint(makers):
            found.add(op)
    return found


def _find_kept_inputs(result: Source) -> set[int]:
    """The inputs that it holds as they were, or with something added."""
    found, seen, pending = set[int](), set[Source](), [result]
    while pending:
        value = pending.pop()
        if isinstance(value, Input):
            found.add(value.position)
        elif isinstance(value, Output) and value not in seen:
            seen.add(value)
            op = value.operation
            is_broadcast = op.primitive is lax.broadcast_in_dim_p
            only_adds_axes = is_broadcast and op.operands[0].size == value.size
            if op.primitive in _KEEPING:
                pending += op.operands
            elif op.primitive is lax.sub_p or only_adds_axes:
                pending.append(op.operands[0])
    return found
