"""Every solver under every transform, against finite differences of plain calls."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import convexa as cx
from tests.solvers import SOLVERS

BY_NAME = {solver.name: solver for solver in SOLVERS}


def rows(solvers, quick):
    """Each is marked as slow unless `quick` says otherwise."""
    marked = [pytest.param(s.name, marks=[] if quick(s) else [pytest.mark.slow]) for s in solvers]
    return pytest.mark.parametrize("name", marked)


WHOLE = [solver for solver in SOLVERS if solver.whole]
whole_grid = rows(WHOLE, lambda solver: solver.name == "minimize")
every_solver = rows(SOLVERS, lambda solver: solver.name in ("minimize", "qp", "lstsq", "set-psd"))
DIRECTIONS = 2


class Probe:
    """A solver as a function of two numbers, each of which moves all of its data at once."""

    def __init__(self, name):
        self.solver = BY_NAME[name]
        rng = np.random.default_rng(0)
        self.moves = {
            key: rng.normal(size=(*value.shape, DIRECTIONS)) / 10
            for key, value in self.solver.data.items()
        }

    def data(self, t, spoilt=0):
        """The problem at t. It is hopeless if `spoilt` is 1, and all NaN if 2."""
        data = {
            key: value + (self.moves[key] * t).sum(-1) for key, value in self.solver.data.items()
        }
        data = jax.tree.map(
            lambda a, b: jnp.where(spoilt == 1, b, a), data, self.solver.spoil(data)
        )
        return jax.tree.map(
            lambda a: (a + jnp.where(spoilt == 2, jnp.nan, 0)).astype(t.dtype), data
        )

    def __call__(self, t, spoilt=0):
        """A number that depends on all of x, value and dual, or zero on failure."""
        solution = self.solver.solve(self.data(t, spoilt))
        flat = ravel_pytree((solution.x, solution.value, solution.dual))[0]
        return jnp.sum(
            jnp.sin(jnp.where(solution.ok, flat, 0)) * jnp.linspace(1, 2, len(flat), dtype=t.dtype)
        )

    @functools.cached_property
    def plain(self):
        return jax.jit(self.__call__)


probe = functools.cache(Probe)
POINTS = np.array([[0, 0], [0.02, -0.01], [-0.01, 0.03], [0.01, 0.01]])


def differences(f, step):
    moves = step * np.eye(DIRECTIONS)
    return lambda t: np.array([(f(t + move) - f(t - move)) / (2 * step) for move in moves])


def slope(f):
    return differences(f, 1e-5)


def curvature(f):
    return differences(differences(f, 2e-4), 2e-4)


def assert_matches(found, wanted, tolerance):
    assert np.abs(wanted).max() > 1e-3
    assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max(), equal_nan=False)


@every_solver
def test_hessian_of_a_batch_with_failures(name):
    f, spoilt = probe(name), np.array([0, 1, 2, 0])

    def slope_twice(t, spoilt):
        return (jax.grad(f)(t, spoilt),) * 2

    second, first = jax.jit(jax.vmap(jax.jacfwd(slope_twice, has_aux=True)))(POINTS, spoilt)
    for i in np.flatnonzero(spoilt == 0):
        assert_matches(first[i], slope(f.plain)(POINTS[i]), 1e-7)
        assert_matches(second[i], curvature(f.plain)(POINTS[i]), 1e-5)
    assert not first[1:3].any()
    assert not second[1:3].any()


@whole_grid
def test_forward_mode(name):
    f = probe(name)
    tangent = jax.jit(lambda t: jax.jvp(f, (t,), (jnp.array([1.0, 2]),))[1])(POINTS[1])
    assert_matches(tangent, slope(f.plain)(POINTS[1]) @ [1, 2], 1e-7)


@whole_grid
def test_gradient_of_nested_batches_under_checkpoint(name):
    f = probe(name)
    total = jax.grad(lambda ts: jax.checkpoint(jax.vmap(jax.vmap(f)))(ts).sum())
    found = jax.jit(total)(POINTS.reshape(2, 2, -1)).reshape(4, -1)
    assert_matches(found, [slope(f.plain)(t) for t in POINTS], 1e-7)


@whole_grid
def test_reverse_over_reverse_through_scan(name):
    f = probe(name)

    def twice(t):
        return lax.scan(lambda u, _: (t + 0.01 * jnp.sin(f(u)), f(u)), t, length=2)[1][-1]

    def by_hand(t):
        return f.plain(t + 0.01 * np.sin(f.plain(t)))

    assert_matches(
        jax.jit(jax.jacrev(jax.grad(twice)))(POINTS[1]), curvature(by_hand)(POINTS[1]), 1e-5
    )


@whole_grid
def test_hessian_through_scan(name):
    f = probe(name)

    def total(t):
        return lax.scan(lambda done, point: (done + f(t + point) * f(t), None), 0.0, POINTS[:2])[0]

    def by_hand(t):
        return sum(f.plain(t + point) * f.plain(t) for point in POINTS[:2])

    assert_matches(jax.jit(jax.hessian(total))(POINTS[2]), curvature(by_hand)(POINTS[2]), 1e-5)


@whole_grid
def test_gradient_through_shard_map_with_a_failure(name):
    f = probe(name)
    mesh = jax.make_mesh(
        (2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    split, whole = PartitionSpec("batch"), PartitionSpec()

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(whole, split, split), out_specs=split)
    def values(shared, points, spoilt):
        return jax.vmap(f)(shared + points, spoilt)

    found = jax.jit(jax.grad(lambda t: values(t, POINTS, np.array([0, 0, 1, 0])).sum()))(
        np.zeros(2)
    )
    assert_matches(found, sum(slope(f.plain)(t) for t in POINTS[[0, 1, 3]]), 1e-7)


@whole_grid
@pytest.mark.slow
def test_gradient_of_a_batch_on_explicit_axes(name):
    f = probe(name)
    mesh = jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))
    points = jax.device_put(POINTS, jax.NamedSharding(mesh, PartitionSpec("batch")))
    found = jax.jit(jax.grad(lambda points: jax.vmap(f)(points).sum()))(points)
    assert found.sharding.spec[0] == "batch"
    assert_matches(np.asarray(found), [slope(f.plain)(t) for t in POINTS], 1e-7)


@whole_grid
def test_float32_under_strict_promotion(name):
    f = probe(name)
    single = jax.vmap(f.data)(POINTS.astype(np.float32))

    def total(data):
        solution = f.solver.solve(data)
        return jnp.sum(solution.x**2), solution

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        slopes, solutions = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(single)
    assert {leaf.dtype for leaf in jax.tree.leaves((slopes, solutions))} == {
        np.dtype("float32"),
        np.dtype("int32"),
    }
    along = sum(np.tensordot(slopes[key][1], move, move.ndim - 1) for key, move in f.moves.items())
    assert_matches(along, slope(lambda t: total(f.data(t))[0])(POINTS[1]), 1e-4)


@whole_grid
def test_a_second_call_compiles_nothing(name, caplog):
    f = probe(name)
    first, second = f.data(POINTS[0]), jax.tree.map(np.asarray, f.data(POINTS[1]))
    f.solver.solve(first)
    with jax.log_compiles():
        solution = f.solver.solve(second | {"tol": 1e-6, "max_iter": 9999})
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    assert solution.status == cx.Status.SOLVED


@pytest.fixture
def accelerator_layout(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


@rows(SOLVERS, lambda solver: solver.name == "minimize")
@pytest.mark.usefixtures("accelerator_layout")
def test_accelerators_get_full_precision_and_no_callback(name):
    program = jax.jit(jax.vmap(jax.grad(probe(name))))
    text = jax.export.export(program, platforms=["cuda", "tpu"])(
        POINTS.astype(np.float32)
    ).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or name not in ("qp", "svm")  # Some others multiply entry by entry.
    assert [line for line in products if "HIGHEST" not in line] == []
    assert "callback" not in re.sub(r"#loc.*", "", text)


@whole_grid
@pytest.mark.usefixtures("accelerator_layout")
def test_the_accelerator_layout_gives_the_same_answers(name, monkeypatch):
    f = probe(name)
    wanted = [slope(f.plain)(t) for t in POINTS[:3]] + [np.zeros(2)]
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, **_: default(*args))
    jax.clear_caches()
    assert_matches(jax.jit(jax.vmap(jax.grad(f)))(POINTS, np.array([0, 0, 0, 1])), wanted, 1e-7)
