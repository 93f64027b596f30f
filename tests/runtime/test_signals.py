"""A signal during a donating call leaves the state usable, and a second one breaks a hang."""

import os
import signal
import sys
import threading
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax._src import api
from support import nnx, run_script

import tracefilter
from tracefilter import raise_if

QUICK, SLOW = jnp.int32(0), jnp.int32(1500)  # A slow step takes some tenths of a second.


@pytest.fixture(autouse=True)
def handlers():
    ours = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit(3)}
    before = {number: signal.signal(number, handler) for number, handler in ours.items()}
    yield
    after = {number: signal.signal(number, handler) for number, handler in before.items()}
    assert after[signal.SIGINT] is signal.default_int_handler
    assert api._post_hook_state.value is None


def send_soon(number=signal.SIGINT):
    threading.Timer(0.05, os.kill, (os.getpid(), number)).start()


def work(trips):
    """One, after so many matrix products."""
    return lax.fori_loop(0, trips, lambda _, x: x @ x, jnp.eye(256))[0, 0]


def advance(state, trips):
    gain = raise_if(work(abs(trips)), trips < 0)
    return {"w": state["w"] + gain}


def start():
    return {"w": jnp.zeros(2)}


def with_equinox():
    step = eqx.filter_jit(lambda trips, state: advance(state, trips), donate="all-except-first")
    return lambda state, trips: step(trips, state)


JITS = {
    "jax.jit": lambda: jax.jit(advance, donate_argnums=0),
    "eqx.filter_jit": with_equinox,
    "ahead of time": lambda: jax.jit(advance, donate_argnums=0).lower(start(), QUICK).compile(),
}


@pytest.mark.parametrize("way", JITS)
def test_it_is_delivered_before_the_next_call(way):
    step, state = JITS[way](), start()
    for _ in range(2):
        state = step(state, QUICK)
    with pytest.raises(KeyboardInterrupt):
        send_soon()
        for _ in range(9):
            state = step(state, SLOW)
    assert state["w"].tolist() == [3, 3]
    assert step(state, QUICK)["w"].tolist() == [4, 4]


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_it_cuts_a_sleep_short(number, error):
    step = JITS["jax.jit"]()
    old = step(start(), QUICK)
    with pytest.raises(error):
        send_soon(number)
        state = step(old, SLOW)
        time.sleep(20)
    assert state["w"].tolist() == [2, 2]


def test_a_handler_that_saves_sees_the_state_and_runs_once():
    step, saved = JITS["jax.jit"](), []
    signal.signal(signal.SIGTERM, lambda *_: saved.append(state["w"].tolist()))
    state = step(start(), QUICK)
    for _ in range(2):  # The first must leave no way round the delivery of the second.
        send_soon(signal.SIGTERM)
        state = step(state, SLOW)
        state = step(state, QUICK)
    time.sleep(0.2)
    assert saved == [[2, 2], [4, 4]]


def test_it_goes_to_the_handler_that_was_there_when_it_came():
    step, heard = JITS["jax.jit"](), []
    state = step(start(), QUICK)
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    send_soon(signal.SIGTERM)
    state = step(state, SLOW)
    signal.signal(signal.SIGTERM, before)
    assert heard == [True]


def test_a_timeout_ends_the_wait():
    def time_out(*_):
        raise TimeoutError

    step = JITS["jax.jit"]()
    state = step(start(), QUICK)
    before = signal.signal(signal.SIGALRM, time_out)
    with pytest.raises(TimeoutError):
        send_soon(signal.SIGALRM)
        step(state, SLOW)
    signal.signal(signal.SIGALRM, before)


def test_nnx_modules_are_updated_first():
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, trips):
        grads = nnx.grad(lambda model: model(jnp.full(2, work(trips))).sum())(model)
        optimizer.update(model, raise_if(grads, tracefilter.nonfinite))

    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    for _ in range(2):
        step(model, optimizer, QUICK)
    with pytest.raises(KeyboardInterrupt):
        send_soon()
        for _ in range(9):
            step(model, optimizer, SLOW)
    assert (optimizer.step[...], model.bias[...].tolist()) == (3, [-3])


@pytest.mark.parametrize("way", JITS)
def test_a_failing_call_gives_its_arguments_back_first(way):
    step, backwards = JITS[way](), -SLOW
    state = step(start(), QUICK)
    with pytest.raises(KeyboardInterrupt):
        send_soon()
        step(state, backwards)
    assert state["w"].tolist() == [1, 1]


def test_a_call_that_does_not_donate_is_interrupted_at_once():
    step = jax.jit(advance)
    state = step(start(), QUICK)
    with pytest.raises(KeyboardInterrupt):
        send_soon()
        state = step(state, SLOW)
    assert state["w"].tolist() == [1, 1]


def test_an_interrupted_wait_does_not_lose_the_failure():
    tracefilter.jit(advance, donate_argnums=0, wait=False)(start(), -SLOW)
    with pytest.raises(KeyboardInterrupt):
        send_soon()
        tracefilter.wait()
    with pytest.raises(tracefilter.CheckError):
        tracefilter.wait()


def test_a_signal_that_comes_while_cpp_starts_the_call_is_held_too():
    step = JITS["jax.jit"]()
    state = step(step(start(), QUICK), QUICK)

    def send_at_the_first_frame(frame, event, arg):
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(send_at_the_first_frame)
        state = step(state, QUICK)
        time.sleep(20)
    assert state["w"].tolist() == [3, 3]


def test_a_call_in_another_thread_holds_nothing():
    step, states = JITS["jax.jit"](), []
    thread = threading.Thread(target=lambda: states.append(step(step(start(), QUICK), SLOW)))
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        send_soon()
        time.sleep(20)
    thread.join()
    assert states[0]["w"].tolist() == [2, 2]


def test_a_hook_that_was_left_set_does_not_touch_another_call():
    checked, other = jax.jit(lambda x: raise_if(x, x < 0)), jax.jit(lambda x, y: x + y)
    checked(1.0), other(1.0, 2.0)

    def interrupt(frame, event, arg):  # Python delivers a pending signal as a function starts.
        if api._post_hook_state.value is not None:
            raise KeyboardInterrupt

    before = sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(interrupt)
        checked(-1.0)
    sys.settrace(before)
    assert other(1.0, 2.0) == 3


PRESSING = """
import jax, jax.numpy as jnp, tracefilter
import faulthandler, os, signal, threading, time

def spin(w, trips):
    tracefilter.raise_if(w, tracefilter.nonfinite)
    return jax.lax.fori_loop(0, trips, lambda _, w: jnp.tanh(w @ w), w)

def press(times, pause):
    for _ in range(times):
        time.sleep(pause)
        print("pressed", flush=True)
        os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
spin = jax.jit(spin, donate_argnums={donated})
w = spin(jnp.ones((256, 256)), 1)
"""


@pytest.mark.parametrize(("donated", "presses"), [((), 1), (0, 2)])
def test_ctrl_c_breaks_a_hang(tmp_path, donated, presses):
    script = f"""
threading.Thread(target=press, args=({presses}, 0.6)).start()
try:
    spin(w, 2**31 - 1)
except KeyboardInterrupt:
    print("interrupted", flush=True)
os._exit(0)
"""
    result = run_script(tmp_path, PRESSING.format(donated=donated) + script)
    assert result.stdout.split() == ["pressed"] * presses + ["interrupted"]


def test_an_interrupt_in_the_last_line_of_a_script_is_not_lost(tmp_path):
    script = """
threading.Thread(target=press, args=(1, 0.05)).start()
save = lambda: (threading.main_thread().join(), time.sleep(1), print("saved"))
threading.Thread(target=save).start()
spin(w, 1500)
"""
    result = run_script(tmp_path, PRESSING.format(donated=0) + script)
    assert "KeyboardInterrupt" in result.stderr and result.returncode == 130
    assert result.stdout.split() == ["pressed", "saved"]


def test_a_handler_that_was_set_in_c_stays(tmp_path):
    script = """
signal.signal(signal.SIGUSR1, lambda *_: print("Python's"))
faulthandler.register(signal.SIGUSR1, chain=True)
spin(w, 100)
signal.raise_signal(signal.SIGUSR1)
"""
    result = run_script(tmp_path, PRESSING.format(donated=0) + script)
    assert result.stdout == "Python's\n" and "most recent call first" in result.stderr
