"""Batched second-order and semidefinite programs."""

import functools
from collections.abc import Callable
from typing import Any

import clarabel
import jax
import jax.numpy as jnp
import moreau
import moreau.jax
import numpy as np
import scipy.sparse
import scs

import convexa as cx
from benchmarks.harness import Entrant, Run, compiled, race


def _dense_pattern(
    n: int, m: int, count: int, cones: Any, tol: float | None = None
) -> dict[str, Any]:
    """moreau's description of a linear objective with dense rows."""
    tight = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tol)
    more = {"ipm_settings": moreau.IPMSettings(**tight)} if tol else {}
    return {
        "n": n,
        "m": m,
        "P_row_offsets": np.zeros(n + 1, int),
        "P_col_indices": np.zeros(0, int),
        "A_row_offsets": np.arange(m + 1) * n,
        "A_col_indices": np.tile(np.arange(n), m),
        "cones": cones,
        "settings": moreau.Settings(batch_size=count, **more),
    }


def socp(run: Run, count: int, n: int, cones: int, k: int) -> None:
    """BATCH,N,CONES,ROWS: SOCPs, with the gradient of ½‖x‖² in all of the data."""
    F = run.normal(count, cones, k, n)
    g = run.normal(count, cones, k)
    d = run.normal(count, cones, n)
    data = (run.normal(count, n), F, g, d / 4, np.linalg.norm(g, axis=-1) + 1)

    def ours(c: jax.Array, *soc: jax.Array) -> jax.Array:
        return cx.socp(c, soc=[soc]).x

    def theirs(tol: float | None) -> Callable[..., jax.Array]:
        kinds = moreau.Cones(so_cone_dims=[k + 1] * cones)
        solver = moreau.jax.Solver(**_dense_pattern(n, cones * (k + 1), count, kinds, tol))

        def solve(
            c: jax.Array, F: jax.Array, g: jax.Array, d: jax.Array, e: jax.Array
        ) -> jax.Array:
            A = -jnp.concatenate([d[:, None], F], axis=1)
            b = jnp.concatenate([e[:, None], g], axis=1)
            return solver.solve(c[:0], A.ravel(), c, b.ravel()).x

        return solve

    def entrant(name: str, solve: Callable[..., jax.Array], data: Any) -> Entrant:
        gradient = jax.grad(lambda data: jnp.sum(jax.vmap(solve)(*data) ** 2) / 2)
        made = compiled(name, gradient, data)
        return made._replace(run=lambda: made.run()[-1])

    exact = jax.tree.map(np.float64, data)
    reference = np.asarray(entrant("", theirs(1e-12), exact).run())
    race(
        run,
        [entrant("convexa", ours, data), entrant("moreau", theirs(None), exact)],
        reference,
        1e-3,
        1e-1,
    )


def _triangles(matrices: np.ndarray, upper: bool) -> np.ndarray:
    """By columns, off-diagonal entries times √2."""
    rows, columns = (np.tril_indices if upper else np.triu_indices)(matrices.shape[-1])
    return np.float64(matrices[..., rows, columns]) * np.where(rows == columns, 1, 2**0.5)


def sdp(run: Run, count: int, k: int, m: int) -> None:
    """BATCH,ORDER,CONSTRAINTS: dense SDPs. The peers get the dual, which they solve faster."""
    A, roots = run.normal(count, m, k, k), run.normal(2, count, k, 2 * k)
    A, (X, S) = (A + A.mT) / 2, roots @ roots.mT / (2 * k)
    b, C = np.einsum("bmij,bij->bm", A, X), S + np.einsum("bmij,bm->bij", A, run.normal(count, m))

    def dual(upper: bool) -> list[tuple]:
        rows = map(scipy.sparse.csc_matrix, -_triangles(A, upper).mT)
        return list(zip(np.float64(b), rows, _triangles(C, upper), strict=True))

    def by_clarabel(problems: list[tuple], tol: float = 1e-8) -> np.ndarray:
        settings, P = clarabel.DefaultSettings(), scipy.sparse.csc_matrix((m, m))
        settings.verbose, settings.tol_gap_rel, settings.tol_gap_abs = False, tol, tol
        solvers = (
            clarabel.DefaultSolver(P, *each, [clarabel.PSDTriangleConeT(k)], settings)
            for each in problems
        )
        return -np.array([solver.solve().obj_val for solver in solvers])

    def by_scs(problems: list[tuple]) -> np.ndarray:
        options = {"verbose": False, "eps_abs": 10 * run.tol, "eps_rel": run.tol}
        found = (
            scs.solve(dict(zip("cAb", each, strict=True)), {"s": [k]}, **options)
            for each in problems
        )
        return -np.array([each["info"]["pobj"] for each in found])

    solver = moreau.CompiledSolver(
        **_dense_pattern(m, k * (k + 1) // 2, count, moreau.Cones(psd_dims=[k]))
    )
    rows, side = -_triangles(A, True).mT.reshape(count, -1), _triangles(C, True)

    def by_moreau() -> np.ndarray:
        solver.setup(np.zeros((count, 0)), rows)
        return -np.sum(solver.solve(np.float64(b), side).x * b, axis=1)

    entrants = [
        compiled("convexa", jax.vmap(lambda *data: cx.sdp(*data).value), C, A, b),
        Entrant("Clarabel", functools.partial(by_clarabel, dual(True))),
        Entrant("SCS", functools.partial(by_scs, dual(False))),
        Entrant("moreau", by_moreau),
    ]
    race(run, entrants, by_clarabel(dual(True), 1e-10), 1e-4, 1e-1)


WORKLOADS = {
    "socp": (socp, ("256,10,4,5", "64,30,6,10", "16,100,10,20")),
    "sdp": (sdp, ("128,5,5", "32,10,10", "8,20,20", "2,50,50")),
}
