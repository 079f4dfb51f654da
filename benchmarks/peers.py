"""Other solvers, each by its fastest route, on a batch of programs with rows A, b, G and h.

A matrix with no batch axis is shared. Whatever can be arranged before the clock starts, is.
"""

from collections.abc import Callable, Iterator
from typing import Any

import daqp
import jax
import jax.numpy as jnp
import moreau
import moreau.jax
import numpy as np
import piqp
import qpax

from benchmarks.checks import Program, clarabel_solution
from benchmarks.harness import Entrant, compiled

_DAQP_EQUALITY = 5
_MOREAU_METHODS = ("active_set", "ipm")


def spread(batch: Program) -> Program:
    """Float64 arrays that all have the batch axis, and a P even if the objective is linear."""
    count, n = batch["q"].shape
    full = {"P": np.zeros((n, n))} | batch
    shapes = {name: (count, *full[name].shape[-2 if name.isupper() else -1 :]) for name in full}
    return {
        name: np.array(np.broadcast_to(full[name], shapes[name]), float, order="C") for name in full
    }


def solvers(batch: Program) -> Iterator[Entrant]:
    """Entrants that return x."""
    full = spread(batch)
    yield Entrant("DAQP", _daqp(full, linear="P" not in batch, shared=batch["G"].ndim == 2))
    yield Entrant("PIQP", _piqp(full))
    for method in _MOREAU_METHODS["P" not in batch :]:
        yield Entrant(f"moreau {method}", _moreau(batch, method))


def differentiators(batch: Program, gradient: Callable[..., Any]) -> Iterator[Entrant]:
    """Entrants that return `gradient(solve)(batch)`, where `solve` maps a batch to its x."""
    for method in _MOREAU_METHODS["P" not in batch :]:
        yield compiled(
            f"moreau {method}",
            gradient(_moreau_layer(batch, method)),
            jax.tree.map(np.float64, batch),
        )
    if "P" in batch:
        yield compiled("qpax", gradient(_qpax_layer), batch)


def reference(batch: Program) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each x, and the inverse of its KKT matrix: Clarabel names the tight rows, NumPy solves."""
    solutions, inverses = [], []
    full = spread(batch)
    for P, q, A, b, G, h in zip(*(full[name] for name in "PqAbGh"), strict=True):
        found = clarabel_solution({"P": P, "q": q, "A": A, "b": b, "G": G, "h": h})
        tight = np.array(found.z) > np.array(found.s)
        tight[: len(b)] = True
        rows = np.vstack([A, G]) * tight[:, None]
        inverse = np.linalg.pinv(
            np.block([[P, rows.T], [rows, -np.diag(~tight * 1.0)]]), hermitian=True
        )
        inverses.append(inverse[: len(q)])
        solutions.append(inverses[-1] @ np.concatenate([-q, np.append(b, h) * tight]))
    return np.array(solutions), inverses


def reference_gradient(batch: Program) -> np.ndarray:
    """The gradient of ½‖x‖² in h."""
    m = batch["h"].shape[1]
    return np.array([x @ inverse[:, -m:] for x, inverse in zip(*reference(batch), strict=True)])


def _daqp(full: Program, linear: bool, shared: bool) -> Callable[[], np.ndarray]:
    rows, upper = (np.concatenate([full[a], full[b]], axis=1) for a, b in ("AG", "bh"))
    lower = np.concatenate([full["b"], np.full_like(full["h"], -1e30)], axis=1)
    sense = np.where(lower[0] > -1e30, _DAQP_EQUALITY, 0).astype(np.int32)
    curvature = [None] * len(rows) if linear else full["P"]
    problems = list(zip(curvature, full["q"], rows, upper, lower, strict=True))
    settings = {"eps_prox": 1.0} if linear else {}

    def reusing_the_factors() -> np.ndarray:
        model, solutions = daqp.Model(), []
        model.setup(*problems[0], sense)
        for _, q, _, high, low in problems:
            model.update(f=q, bupper=high, blower=low, sense=sense)
            solutions.append(model.solve()[0].copy())
        return np.array(solutions)

    if shared and not linear:
        return reusing_the_factors
    return lambda: np.array([daqp.solve(*one, sense, **settings)[0] for one in problems])


def _piqp(full: Program) -> Callable[[], np.ndarray]:
    def solve(P: Any, q: Any, A: Any, b: Any, G: Any, h: Any) -> np.ndarray:
        solver = piqp.DenseSolver()
        solver.setup(P, q, A, b, G, None, h)
        solver.solve()
        return solver.result.x.copy()

    problems = [
        [np.asfortranarray(part) for part in one]
        for one in zip(*(full[name] for name in "PqAbGh"), strict=True)
    ]
    return lambda: np.array([solve(*one) for one in problems])


def _moreau_structure(batch: Program, method: str) -> dict[str, Any]:
    (count, n), p, m = batch["q"].shape, batch["b"].shape[1], batch["h"].shape[1]
    curved = n * ("P" in batch)
    return {
        "n": n,
        "m": p + m,
        "P_row_offsets": np.arange(n + 1) * curved,
        "P_col_indices": np.tile(np.arange(n), curved),
        "A_row_offsets": np.arange(p + m + 1) * n,
        "A_col_indices": np.tile(np.arange(n), p + m),
        "cones": moreau.Cones(num_zero_cones=p, num_nonneg_cones=m),
        "settings": moreau.Settings(batch_size=count, solver=method),
    }


def _moreau_values(batch: Program, xp: Any) -> tuple[Any, ...]:
    rows = xp.concatenate([batch["A"], batch["G"]], axis=-2)
    lead = rows.shape[:-2]
    P = batch["P"].reshape(*lead, -1) if "P" in batch else xp.zeros((*lead, 0))
    return P, rows.reshape(*lead, -1), batch["q"], xp.concatenate([batch["b"], batch["h"]], axis=1)


def _moreau(batch: Program, method: str) -> Callable[[], np.ndarray]:
    solver = moreau.CompiledSolver(**_moreau_structure(batch, method))
    P, rows, q, side = _moreau_values(jax.tree.map(np.float64, batch), np)

    def run() -> np.ndarray:
        solver.setup(P, rows)
        return solver.solve(q, side).x

    return run


def _moreau_layer(batch: Program, method: str) -> Callable[[Program], jax.Array]:
    solver = moreau.jax.Solver(**_moreau_structure(batch, method))

    def layer(batch: Program) -> jax.Array:
        values = _moreau_values(batch, jnp)
        axes = [0 if value.ndim == 2 else None for value in values]
        return jax.vmap(lambda *one: solver.solve(*one).x, axes)(*values)

    return layer


def _qpax_layer(batch: Program) -> jax.Array:
    tol = 1e-8 if batch["q"].dtype == np.float64 else 1e-4

    def solve(*one: jax.Array) -> jax.Array:
        return qpax.solve_qp_primal(*one, solver_tol=tol, target_kappa=tol)

    parts = [batch[name] for name in "PqAbGh"]
    axes = [0 if batch[name].ndim == 2 + name.isupper() else None for name in "PqAbGh"]
    return jax.vmap(solve, axes)(*parts)
