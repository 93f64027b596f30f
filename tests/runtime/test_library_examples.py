"""The examples in the docstrings of Optax and Flax, as installed, with a check added."""

import doctest
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import failure

from tracefilter import nonfinite, raise_if

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Some donated")

OPTIMIZERS = "adam adafactor lamb lars lion noisy_sgd novograd radam rmsprop rprop sgd sm3 yogi"


def set_up_of(name):
    """The variables of an optimizer's example, as they are before its training loop."""
    variables = {}
    for example in doctest.DocTestParser().get_examples(getattr(optax, name).__doc__):
        if example.source.startswith("for "):
            return variables
        exec(example.source, variables)
    pytest.fail("The example has no loop.")


@pytest.mark.optimised
@pytest.mark.parametrize("checked", ["grads", "state"])
@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_an_optimizer_of_optax_skips_a_bad_step(name, checked):
    example = set_up_of(name)

    def train(checked, scales):
        def check(what, tree):
            return raise_if(tree, nonfinite) if what == checked else tree

        @jax.jit(donate_argnums=(0, 1))
        def step(params, state, scale):
            grads = check("grads", jax.grad(example["f"])(params) * scale)
            updates, state = example["solver"].update(grads, state, params)
            return check("state", (optax.apply_updates(params, updates), state))

        both = jax.tree.map(jnp.copy, (example["params"], example["opt_state"]))
        for scale in scales:
            if np.isnan(scale):
                assert failure(step, *both, scale).report.origin.argument == "scale"
            else:
                both = step(*both, scale)
        return np.asarray(both[0])

    skipping = train(checked, [1.0, np.nan, 1.0, np.nan, 1.0])
    np.testing.assert_array_equal(skipping, train(checked, [1.0] * 3))
    np.testing.assert_array_max_ulp(skipping, train(None, [1.0] * 3), maxulp=2)


@pytest.mark.parametrize("name", ["Optimizer", "EMA", "grad", "jit_partial", "update"])
def test_an_example_of_nnx_prints_the_same_with_checked_gradients(name, monkeypatch):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # The module itself is patched.
    text, calls = getattr(nnx, name).__doc__, []

    def with_a_check(transform):
        def differentiate(*args, **kwargs):
            gradient = transform(*args, **kwargs)

            @functools.wraps(gradient)
            def checked(*args):
                calls.append(name)
                return raise_if(gradient(*args), nonfinite)

            return nnx.jit(checked)

        return differentiate

    for transform in "grad", "value_and_grad":
        monkeypatch.setattr(nnx, transform, with_a_check(getattr(nnx, transform)))
    # Flax's examples print more digits than XLA keeps from one release to the next.
    text = re.sub(r"(\.\d{3})\d+", r"\1...", text)
    example = doctest.DocTestParser().get_doctest(text, {"jax": jax}, name, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.DocTestRunner(optionflags=flags).run(example).failed == 0
    assert calls
