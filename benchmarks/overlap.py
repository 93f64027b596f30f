"""What waiting for a check costs a loop whose host work is as long as its step."""

import time

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import checkify
from timing import interleaved, once, print_table, ratio
from workloads import checkify_check, error_if, loss, network, ours

import tracefilter

STEPS = 10
CHECKS = {
    "unchecked": lambda tree: tree,
    "`raise_if`": ours(),
    "`raise_if(wait=False)`": ours(wait=False),
    "`error_if`": error_if,
    "checkify": checkify_check,
}


def under_jax_jit(check):
    def step(params, x):
        grads = check(jax.grad(loss)(params, x))
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads)

    params, x = network(8, 256, 512)
    state = [params]
    jitted = jax.jit(checkify.checkify(step) if check is checkify_check else step, donate_argnums=0)

    def call():
        state[0] = jitted(state[0], x)
        if check is checkify_check:
            error, state[0] = state[0]
            error.throw()

    return call, lambda: jax.block_until_ready(state)


def under_nnx_jit(check):
    def step(model, x):
        params = nnx.state(model)
        grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
        if check is checkify_check:
            error, grads = checkify.checkify(check)(grads)
        else:
            error, grads = None, check(grads)
        nnx.update(model, jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads))
        return error

    rngs = nnx.Rngs(0)
    layers = [x for _ in range(8) for x in (nnx.Linear(256, 256, rngs=rngs), jnp.tanh)]
    model, x = nnx.Sequential(*layers), network(1, 256, 512)[1]
    jitted = nnx.jit(step, donate_argnums=0)

    def call():
        if error := jitted(model, x):
            error.throw()

    return call, lambda: jax.block_until_ready(nnx.state(model))


def loop(call, finish, pause):
    def run():
        for _ in range(STEPS):
            time.sleep(pause)  # It stands for loading a batch.
            call()
        finish()
        tracefilter.wait()

    return run


def measure(build):
    steps = {name: build(check) for name, check in CHECKS.items()}
    alone = loop(*steps["unchecked"], 0)
    alone()
    pause = min(once(alone) for _ in range(5)) / STEPS
    samples = interleaved({name: loop(*step, pause) for name, step in steps.items()}, rounds=15)
    return [ratio(samples, name, "unchecked") for name in list(CHECKS)[1:]]


if __name__ == "__main__":
    columns = zip(list(CHECKS)[1:], measure(under_jax_jit), measure(under_nnx_jit), strict=True)
    title = "A loop whose host work is as long as its step, over the unchecked loop"
    print_table(title, ["", "`jax.jit`", "`nnx.jit`"], list(columns))
