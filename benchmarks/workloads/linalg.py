"""Least squares and conjugate gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
from jax.experimental import sparse

import convexa as cx
from benchmarks.harness import Entrant, Run, compiled, race

Solver = Callable[[Any, jax.Array], jax.Array]


def _lineax_lstsq(solver: Any) -> Solver:
    return lambda A, b: (
        lineax.linear_solve(lineax.MatrixLinearOperator(A), b, solver, throw=False).value
    )


_FITTERS: dict[str, Solver] = {
    "convexa": lambda A, b: cx.lstsq(A, b).x,
    "lineax QR": _lineax_lstsq(lineax.QR()),
    "jnp.linalg.lstsq": lambda A, b: jnp.linalg.lstsq(A, b)[0],
}


def _batched(run: Run, solve: Solver) -> Solver:
    return jax.vmap(solve, (None if run.shared else 0, 0))


def _with_gradient(solve: Solver) -> Callable[..., Any]:
    """The gradient of ½‖x‖² in b, and in A."""
    return jax.grad(lambda A, b: jnp.sum(solve(A, b) ** 2) / 2, (1, 0))


def _first(entrant: Entrant) -> Entrant:
    return entrant._replace(run=lambda: entrant.run()[0])


def fit_batch(run: Run, count: int, m: int, n: int) -> None:
    """BATCH,M,N: batched least squares, alone and with its gradient."""
    A = run.normal(*(() if run.shared else (count,)), m, n)
    b = run.normal(count, m)
    inverse = np.linalg.pinv(A.astype(float))
    x = inverse @ b[..., None]
    entrants = [compiled(name, _batched(run, f), A, b) for name, f in _FITTERS.items()]
    race(run, entrants, x[..., 0], 1e-10, 1e-4)
    entrants = [
        _first(compiled(name, _with_gradient(_batched(run, f)), A, b))
        for name, f in _FITTERS.items()
    ]
    race(
        run._replace(title=f"{run.title}, gradient"),
        entrants,
        (inverse.mT @ x)[..., 0],
        1e-10,
        1e-4,
    )


def fit_tall(run: Run, m: int, n: int) -> None:
    """M,N: one least-squares problem."""
    A, b = run.normal(m, n), run.normal(m)
    entrants = [compiled(name, _FITTERS[name], A, b) for name in ("convexa", "lineax QR")]
    by_columns = np.asfortranarray(A)
    gelsy = functools.partial(scipy.linalg.lstsq, lapack_driver="gelsy", check_finite=False)
    entrants.append(Entrant("SciPy gelsy", lambda: gelsy(by_columns, b)[0]))
    race(run, entrants, np.linalg.lstsq(A.astype(float), b)[0][None], 1e-10, 1e-4)


def _cg_peers(run: Run) -> dict[str, Solver]:
    def by_lineax(A: Any, b: jax.Array) -> jax.Array:
        tag = lineax.positive_semidefinite_tag
        operator = lineax.FunctionLinearOperator(lambda v: A @ v, jax.typeof(b), tag)
        # It tests each entry of the residual, and of the last step.
        solver = lineax.CG(run.tol, 4 * run.tol, stabilise_every=None)
        return lineax.linear_solve(operator, b, solver, throw=False).value

    return {
        "jax.scipy": lambda A, b: jax.scipy.sparse.linalg.cg(lambda v: A @ v, b, tol=run.tol)[0],
        "lineax": by_lineax,
    }


def cg_batch(run: Run, count: int, n: int) -> None:
    """BATCH,N: batched dense CG, alone and with its gradient."""
    root = run.normal(*(() if run.shared else (count,)), n, 2 * n)
    A, b = root @ root.mT / (2 * n), run.normal(count, n)
    solvers = {"convexa": lambda A, b: cx.cg(A, b).x} | _cg_peers(run)
    x = np.linalg.solve(A.astype(float), b[..., None])
    entrants = [compiled(name, _batched(run, f), A, b) for name, f in solvers.items()]
    race(run, entrants, x[..., 0], 1e-5, 1e-2)
    entrants = [
        _first(compiled(name, _with_gradient(_batched(run, f)), A, b))
        for name, f in solvers.items()
    ]
    slope = np.linalg.solve(A.astype(float), x)[..., 0]
    race(run._replace(title=f"{run.title}, gradient"), entrants, slope, 1e-4, 1e-1)


def _race_sparse(run: Run, laplacian: Any) -> None:
    """One implicit step of diffusion, which takes one or two hundred iterations."""
    n = laplacian.shape[0]
    A = (laplacian + 0.03 * scipy.sparse.eye_array(n)).tocsr().astype(run.dtype)
    b = run.normal(n)
    entrants = [compiled("convexa", lambda A, b: cx.cg(A, b).x, cx.operator(A), b)]
    entrants.append(Entrant("convexa, from CSR", lambda: cx.cg(A, b).x.block_until_ready()))
    entrants.append(Entrant("SciPy", lambda: scipy.sparse.linalg.cg(A, b, rtol=run.tol)[0]))
    rows = sparse.BCSR.from_scipy_sparse(A)
    entrants += [compiled(name, solve, rows, b) for name, solve in _cg_peers(run).items()]
    x = scipy.sparse.linalg.cg(A.astype(float), b.astype(float), rtol=1e-13)[0]
    race(run, entrants, x[None], 1e-5, 1e-2)


def _laplacian(run: Run, starts: np.ndarray, ends: np.ndarray, n: int) -> Any:
    """Of the graph with these edges, and random conductances."""
    edges = (starts.ravel().astype(np.int32), ends.ravel().astype(np.int32))
    links = scipy.sparse.coo_array((run.rng.uniform(0.5, 1.5, starts.size), edges), (n, n))
    links = (links + links.T).tocsr()
    return scipy.sparse.diags_array(links.sum(axis=1)) - links


def cg_grid(run: Run, *sides: int) -> None:
    """SIDE,SIDE[,SIDE]: sparse CG on a grid."""
    nodes = np.arange(np.prod(sides)).reshape(sides)
    starts, ends = (
        np.concatenate([np.delete(nodes, end, axis).ravel() for axis in range(len(sides))])
        for end in (0, -1)
    )
    _race_sparse(run, _laplacian(run, starts, ends, nodes.size))


def cg_irregular(run: Run, n: int) -> None:
    """N: sparse CG on a triangle mesh of random points, numbered at random."""
    corners = scipy.spatial.Delaunay(run.rng.uniform(size=(n, 2))).simplices
    _race_sparse(run, _laplacian(run, corners, np.roll(corners, 1, axis=1), n) / 2)


WORKLOADS = {
    "lstsq": (fit_batch, ("4096,10,3", "1024,50,10", "256,200,30")),
    "lstsq-tall": (fit_tall, ("2000,50", "20000,100", "100000,200")),
    "cg-dense": (cg_batch, ("4096,8", "1024,32", "128,100")),
    "cg-grid": (cg_grid, ("100,100", "46,46,46", "1000,1000")),
    "cg-irregular": (cg_irregular, ("10000", "100000", "1000000")),
}
