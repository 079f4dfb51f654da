"""What the docs show must run, in JAX's default float32."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import jax

from convexa.programs import front

ROOT = Path(__file__).parent.parent


def test_the_controller_learns_despite_infeasible_states(tmp_path):
    command = [sys.executable, ROOT / "examples/learn_mpc.py", "--epochs=10", "--carts=64"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    before, after = map(float, re.search(r"cost (\S+) -> (\S+),", output).groups())
    assert after < 0.8 * before
    assert int(re.search(r"(\d+) of 64 carts", output)[1]) > 0
    assert (tmp_path / "learn_mpc.png").stat().st_size > 10_000


def test_the_readme_and_the_docstrings():
    names = {}
    with jax.enable_x64(False):
        exec(
            re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1],
            names,
        )
        results = doctest.testmod(front)
    assert names["sensitivities"].shape == (1000, 3, 3)
    assert abs(names["sensitivities"].sum(axis=1)).max() < 1e-4 < names["sensitivities"].max()
    assert results.attempted > results.failed == 0
