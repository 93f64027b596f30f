"""Make docs/report.svg from what a real failure prints on a terminal: python docs/make_report.py"""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

WIDTH = 92
PROGRAM = """\
import jax
import jax.numpy as jnp

from tracefilter import nonfinite, raise_if


def loss(params, x):
    hidden = jax.nn.relu(x @ params["hidden"])
    return jnp.mean((hidden @ params["out"] - jnp.sin(x[:, 0])) ** 2)


@jax.jit(donate_argnums=0)
def step(params, x):
    grads = raise_if(jax.grad(loss)(params, x), nonfinite, name="grads")
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)


params = {"hidden": jax.random.normal(jax.random.key(0), (4, 16)), "out": jnp.zeros(16)}
for number in range(300):
    x = jax.random.normal(jax.random.key(number), (32, 4))
    params = step(params, x.at[5, 1].set(99999) if number == 200 else x)
"""


def failure():
    terminal = {"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": str(WIDTH)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(PROGRAM)
        command, env = [sys.executable, "train.py"], os.environ | terminal
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if "CheckError" not in result.stderr or result.stderr.count("Traceback") != 1:
        sys.exit(f"Expected one failed check, but got:\n{result.stderr}")
    return result.stderr


def main():
    console = Console(file=io.StringIO(), record=True, width=WIDTH)
    console.print(Text.from_ansi(failure().rstrip()))
    picture = console.export_svg(title="python train.py", theme=MONOKAI, unique_id="report")
    # Without rich's web fonts, viewing the picture fetches nothing.
    picture = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    Path(__file__).with_name("report.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
