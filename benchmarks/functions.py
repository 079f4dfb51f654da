"""Time every public function: python -m benchmarks.functions [NAME ...]

It prints a Markdown table. In float32, a small problem is called directly, under `jit`, under
`vmap` and under `grad`, and a large one under `jit` and `grad`.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import convexa as cx
from benchmarks.harness import compiled, seconds
from convexa import project, prox

BATCH = 64
Data = tuple[np.ndarray, ...]
_RNG = np.random.default_rng(3)


def _normal(*shape: int) -> np.ndarray:
    return _RNG.normal(size=shape).astype(np.float32)


def _definite(n: int) -> np.ndarray:
    root = _normal(n, 2 * n)
    return root @ root.T / (2 * n)


def vector(n: int) -> Data:
    return (_normal(n),)


def vectors(n: int) -> Data:
    return _normal(n), _normal(n)


def triples(n: int) -> Data:
    return (_normal(n, 3),)


def square(n: int) -> Data:
    return (_normal(n, n),)


def system(n: int) -> Data:
    return _definite(n), _normal(n)


def tall(n: int) -> Data:
    return _normal(5 * n, n) / (5 * n) ** 0.5, _normal(5 * n)


def wide(n: int) -> Data:
    return _normal(n // 2, n), _normal(n)


def program(n: int) -> Data:
    return _definite(n), _normal(n), _normal(2 * n, n) / n**0.5, np.abs(_normal(2 * n)) + 0.1


def stack(n: int) -> Data:
    return _definite(n), np.stack([_definite(n) for _ in range(n)])


def classes(n: int) -> Data:
    X = _normal(n, 12)
    return X + np.sign(X[:, :1]) * np.eye(12, dtype=X.dtype)[0], np.sign(X[:, 0])


def _logistic(x: jax.Array, A: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(jax.nn.softplus(A @ x - b) - A @ x / 2) + x @ x / 100


def _on_batch(x: jax.Array, rows: Any) -> jax.Array:
    return _logistic(x, *rows)


def _descent(method: Any, **options: Any) -> Callable[..., Any]:
    return lambda A, b: method(_logistic, 0 * A[0], args=(A, b), **options)


def _conic(P: Any, q: Any, G: Any, h: Any) -> Any:
    pairs = [cx.cones.SecondOrder(2)] * len(q)
    return cx.conic(P, q, G, h * np.tile(np.float32([1, 0]), len(q)), pairs)


_KEY, _SETS = jax.random.key(0), [project.ball, project.nonnegative]
_BY_VECTOR = (project.nonnegative, project.ball, project.l1_ball, project.simplex, project.soc)
_BY_MATRIX = (project.psd, project.nuclear_ball, project.spectral_ball, prox.nuclear)
_KRYLOV = (cx.cg, cx.minres, cx.steepest_descent, cx.richardson, cx.chebyshev)
_SMOOTH = (cx.minimize, cx.newton, cx.lbfgs, cx.nonlinear_cg)
_GRADIENT = (cx.gradient_descent, cx.accelerated_gradient)
_LONG, _ORDER = (13, 300_000), (7, 300)

# Each row is a call, what draws its data, and the small and the large size.
CASES: dict[str, tuple[Callable[..., Any], Callable[[int], Data], tuple[int, int]]] = {
    "qp": (lambda P, q, G, h: cx.qp(P, q, G=G, h=h), program, _ORDER),
    "lp": (lambda P, q, G, h: cx.lp(q, G=G, h=h, lb=-1, ub=1), program, _ORDER),
    "socp": (lambda P, q, G, h: cx.socp(q, soc=[(P, 0 * q, 0 * q, 1)], G=G, h=h), program, _ORDER),
    "qcqp": (lambda P, q, G, h: cx.qcqp(P, q, quad=[(G.T @ G, q, -1)]), program, _ORDER),
    "conic": (_conic, program, _ORDER),
    "sdp": (lambda C, A: cx.sdp(C, A, jnp.trace(A, axis1=1, axis2=2)), stack, (7, 60)),
    "enclosing_ball": (cx.enclosing_ball, triples, _LONG),
    "trust_region": (cx.trust_region, system, _ORDER),
    "linear_over_ellipsoid": (lambda A, c: cx.linear_over_ellipsoid(c, A), system, _ORDER),
    "gaussian_kl": (lambda A, m: cx.gaussian_kl(m, A, 0 * m, A + np.eye(len(m))), system, _ORDER),
    **{each.__name__: (each, system, (7, 1500)) for each in _KRYLOV},
    "logdet": (lambda A, _: cx.logdet(A), system, _ORDER),
    "lstsq": (cx.lstsq, tall, _ORDER),
    "qr": (lambda A, _: cx.qr(A)[1], tall, _ORDER),
    "householder": (cx.householder, vector, _LONG),
    "rank": (lambda A, _: cx.rank(A).astype(A.dtype), tall, _ORDER),
    "range_space": (lambda A, _: cx.range_space(A).basis, tall, _ORDER),
    "null_space": (lambda A, _: cx.null_space(A).basis, wide, _ORDER),
    **{each.__name__: (_descent(each), tall, _ORDER) for each in (*_SMOOTH, *_GRADIENT)},
    "coordinate_descent": (
        lambda A, b: cx.coordinate_descent(cx.SquaredError(A, b), 0 * A[0]),
        tall,
        _ORDER,
    ),
    "subgradient": (_descent(cx.subgradient, step=0.1, max_iter=100), tall, _ORDER),
    "online_gradient_descent": (
        lambda A, b: cx.online_gradient_descent(_on_batch, 0 * A[0], (A, b), step=0.1),
        tall,
        _ORDER,
    ),
    "sgd": (
        lambda A, b: cx.sgd(_on_batch, 0 * A[0], (A, b), key=_KEY, step=0.1, batch_size=5),
        tall,
        _ORDER,
    ),
    "svm, linear": (lambda X, y: cx.svm(X, y).solution, classes, (70, 30_000)),
    "svm, RBF": (
        lambda X, y: cx.svm(X, y, kernel=cx.kernels.RBF(0.1)).solution,
        classes,
        (70, 3000),
    ),
    "perceptron": (lambda X, y: cx.perceptron(X, y).solution, classes, (70, 30_000)),
    "lasso": (lambda X, y: cx.lasso(X, y, 0.5 / len(y)), tall, _ORDER),
    "lasso_path": (
        lambda X, y: cx.lasso_path(X, y, np.float32([2, 1, 0.5]) / len(y)),
        tall,
        _ORDER,
    ),
    **{f"project.{each.__name__}": (each, vector, _LONG) for each in _BY_VECTOR},
    "project.box": (lambda x: project.box(x, -1, 1), vector, _LONG),
    "project.capped_simplex": (lambda x: project.capped_simplex(x, 3), vector, _LONG),
    "project.monotone": (project.monotone, vector, _LONG),
    "project.intersection": (lambda x: project.intersection(x, _SETS), vector, _LONG),
    "project.hyperplane": (project.hyperplane, vectors, _LONG),
    "project.halfspace": (project.halfspace, vectors, _LONG),
    "project.box_hyperplane": (lambda x, a: project.box_hyperplane(x, a, 0, -1, 1), vectors, _LONG),
    "project.exponential": (jax.vmap(project.exponential), triples, (1, 30_000)),
    "project.power": (jax.vmap(lambda x: project.power(x, 0.3)), triples, (1, 30_000)),
    "project.ellipsoid": (lambda A, x: project.ellipsoid(x, A), system, _ORDER),
    "project.affine": (lambda A, x: project.affine(x, A, A[:, 0]), wide, _ORDER),
    "project.null_space": (lambda A, x: project.null_space(x, A), wide, _ORDER),
    "project.span": (lambda A, x: project.span(x, A), tall, _ORDER),
    "project.polyhedron": (lambda P, x, G, h: project.polyhedron(x, G=G, h=h), program, _ORDER),
    "project.correlation": (project.correlation, square, (7, 100)),
    **{
        f"{'prox' if each is prox.nuclear else 'project'}.{each.__name__}": (each, square, _ORDER)
        for each in _BY_MATRIX
    },
    **{
        f"prox.{each.__name__}": (each, vector, _LONG)
        for each in (prox.l1, prox.elastic_net, prox.group_l2)
    },
}


def _answer(call: Callable[..., Any], *data: Any) -> jax.Array:
    found = call(*data)
    return found.x if isinstance(found, cx.Solution) else jax.tree.leaves(found)[0]


def _cell(run: Callable[[], Any], count: int = 1) -> str:
    """Microseconds per problem, with a mark if any answer is NaN."""
    failed = any(np.isnan(leaf).any() for leaf in jax.tree.leaves(run()))
    took = float(f"{1e6 * min(seconds(run) for _ in range(2)) / count:.2g}")
    return f"{took:,.{int(took < 10)}f}" + " (NaN)" * failed


def row(name: str) -> str:
    """One function's line of the table."""
    call, draw, sizes = CASES[name]
    answer = functools.partial(_answer, call)
    small, large = jax.device_put([draw(size) for size in sizes])
    batch = jax.tree.map(lambda *parts: np.stack(parts), *(draw(sizes[0]) for _ in range(BATCH)))
    slope = jax.grad(lambda data: jnp.sum(jnp.sin(answer(*data))))
    start = time.perf_counter()
    answer(*small).block_until_ready()
    first = time.perf_counter() - start
    cells = [_cell(lambda: answer(*small).block_until_ready())]
    cells += [_cell(compiled(name, answer, *small).run)]
    cells += [_cell(compiled(name, jax.vmap(answer), *batch).run, BATCH)]
    cells += [_cell((backward := compiled(name, slope, small)).run)]
    cells += [_cell(compiled(name, answer, *large).run), _cell(compiled(name, slope, large).run)]
    cells += [f"{first:.1f}; {backward.compile_seconds:.1f}"]
    return f"| `{name}` | {sizes[0]:,}; {sizes[1]:,} | {' | '.join(cells)} |"


def main() -> None:
    """Print the rows that are asked for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    print("| function | n | direct | `jit` | `vmap` | `grad` | large | large `grad` | compile s |")
    print("| --- " * 9 + "|")
    for name in parser.parse_args().names:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
