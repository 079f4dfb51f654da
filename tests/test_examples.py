"""What the docs show must run, in JAX's default float32."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import convexa

ROOT = Path(__file__).parent.parent


def run(example, folder, *options):
    command = [sys.executable, ROOT / "examples" / example, *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_the_matrix_free_fit_matches_the_dense_one(tmp_path):
    output = run("fit_gaussian_process.py", tmp_path, "--points=128", "--steps=40")
    free, dense = np.array([line.split()[1:] for line in output.splitlines()[-2:]], float)
    assert_allclose(free, dense, rtol=0.05)
    assert abs(dense[2] - 0.3) < 0.06


def test_sparse_attention_learns_the_digits(tmp_path):
    output = run("sparse_attention.py", tmp_path, "--steps=150")
    accuracy, zeros = map(float, re.findall(r"([\d.]+)%", output))
    assert accuracy > 85
    assert zeros > 50


@pytest.mark.slow
def test_the_controller_learns_despite_infeasible_states(tmp_path):
    output = run("learn_mpc.py", tmp_path, "--epochs=10", "--carts=64")
    before, after = map(float, re.search(r"cost (\S+) -> (\S+),", output).groups())
    assert after < 0.8 * before
    assert int(re.search(r"(\d+) of 64 carts", output)[1]) > 0
    assert (tmp_path / "learn_mpc.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_sweep_stays_under_its_bounds(tmp_path):
    output = run("sweep_rates.py", tmp_path)
    ratios = [float(ratio) for ratio in re.findall(r"reaches (\S+) of", output)]
    assert len(ratios) == 3
    assert 0.9 < max(ratios) <= 1.001
    assert (tmp_path / "sweep_rates.png").stat().st_size > 10_000


@pytest.mark.slow
def test_tuned_penalties_find_the_useless_features(tmp_path):
    output = run("tune_penalties.py", tmp_path, "--steps=20")
    before, after = map(float, re.search(r"test loss (\S+) -> (\S+)", output).groups())
    real, useless = map(float, re.search(r"real features (\S+), noise (\S+)", output).groups())
    assert after < 0.95 * before
    assert useless > 1.5 * real


@pytest.mark.slow
def test_the_portfolio_layer_learns_within_its_cap(tmp_path):
    output = run("learn_portfolio.py", tmp_path, "--steps=30")
    before, after = map(float, re.search(r"return (\S+)% -> (\S+)%", output).groups())
    risk, cap = map(float, re.search(r"risk (\S+)% of (\S+)%", output).groups())
    assert after > before + 0.5
    assert risk <= cap


@pytest.mark.slow
def test_the_cut_lies_under_its_relaxation(tmp_path):
    output = run("max_cut.py", tmp_path, "--nodes=12")
    bound, cut, predicted, measured = map(float, re.findall(r"\d+\.\d+", output))
    assert 0.878 * bound < cut <= bound
    assert_allclose(predicted, measured, rtol=0.05)


@pytest.mark.slow
def test_the_ball_shrinks_along_its_gradient(tmp_path):
    output = run("enclose_points.py", tmp_path, "--points=2000")
    before, after = map(float, re.search(r"radius (\S+) -> (\S+)", output).groups())
    assert after < before
    assert (tmp_path / "enclose_points.png").stat().st_size > 10_000


@pytest.mark.slow
def test_gradients_tune_an_svm_as_well_as_a_grid(tmp_path):
    by_grid, by_gradient = map(
        float, re.findall(r"loss ([\d.]+)", run("tune_svm.py", tmp_path, "--side=6"))
    )
    assert by_gradient < 1.02 * by_grid
    assert (tmp_path / "tune_svm.png").stat().st_size > 10_000


@pytest.mark.slow
def test_work_is_split_over_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    output = run("many_devices.py", tmp_path)
    assert "1024 portfolios on 4 devices hold 1024.0" in output
    assert float(re.search(r"misses by (\S+),", output)[1]) < 0.03


def test_the_readme():
    names = {}
    with jax.enable_x64(False):
        exec(
            re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1],
            names,
        )
    assert names["sensitivities"].shape == (1000, 3, 3)
    assert abs(names["sensitivities"].sum(axis=1)).max() < 1e-4 < names["sensitivities"].max()


class ToFourPlaces(doctest.OutputChecker):
    def check_output(self, want, got, _):
        def rounded(text):
            text = re.sub(r"-?\d+\.\d*(e[-+]\d+)?", lambda x: str(round(float(x[0]), 4) + 0), text)
            return re.findall(r"[^\s\[\]]+|\S", text)

        return rounded(want) == rounded(got)


MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(convexa.__path__, "convexa.")
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [each for each in MODULES if ">>>" in Path(each.__file__).read_text("utf-8")],
    ids=lambda each: each.__name__,
)
def test_docstring_examples(module):
    runner = doctest.DocTestRunner(ToFourPlaces())
    with jax.enable_x64(False):
        for test in doctest.DocTestFinder().find(
            module, extraglobs={"cx": convexa, "jax": jax, "jnp": jax.numpy}
        ):
            runner.run(test)
    results = runner.summarize()
    assert results.attempted > results.failed == 0
