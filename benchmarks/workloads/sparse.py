"""Large sparse programs, to a tolerance of 1e-4."""

import resource
import time
from collections.abc import Callable
from typing import Any

import jaddle.jaddle_linear
import jax
import jax.numpy as jnp
import mpax
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

import convexa as cx
from benchmarks.checks import Program, objective, solve, violation
from benchmarks.harness import Entrant, Run, compiled, race

TOL = 1e-4


def _whole(program: Program) -> Program:
    """With every block present."""
    n = len(program["q"])
    none = scipy.sparse.csr_array((0, n))
    program = {"A": none, "b": np.zeros(0), "G": none, "h": np.zeros(0)} | program
    sides = (("lb", -np.inf), ("ub", np.inf))
    return program | {name: np.full(n, program.get(name, far), float) for name, far in sides}


def _by_mpax(program: Program, tol: float, steps: int = 10**6) -> tuple[Callable[..., Any], Any]:
    whole = _whole(program)
    A, G = (BCOO.from_scipy_sparse(matrix) for matrix in (whole["A"], -whole["G"]))
    rest = (whole["q"], A, whole["b"], G, -whole["h"], whole["lb"], whole["ub"])
    options = {"eps_abs": tol, "eps_rel": tol, "iteration_limit": steps}
    if "P" in program:
        return mpax.raPDHG(**options).optimize, mpax.create_qp(
            BCOO.from_scipy_sparse(program["P"]), *rest
        )
    return mpax.r2HPDHG(**options).optimize, mpax.create_lp(*rest)


def mpax_within(program: Program, seconds: float) -> tuple[bool, float]:
    """Whether MPAX says that it has solved the program in this time, and its objective."""

    def timed(steps: int) -> tuple[Any, float]:
        optimize, problem = _by_mpax(program, TOL, steps)
        run = jax.jit(lambda: optimize(problem)).lower().compile()
        start = time.perf_counter()
        return jax.block_until_ready(run()), time.perf_counter() - start

    found, spent = timed(2000)
    if found.termination_status != mpax.utils.TerminationStatus.OPTIMAL:
        found, spent = timed(int(2500 * seconds / spent))
    solved = found.termination_status == mpax.utils.TerminationStatus.OPTIMAL
    return bool(solved) and spent <= seconds, objective(program, np.asarray(found.primal_solution))


def _as_operators(program: Program) -> Program:
    return program | {name: cx.operator(program[name]) for name in "PAG" if name in program}


def _ours(program: Program, tol: float) -> Entrant:
    return compiled("convexa", lambda data: solve(data, tol=tol).x, _as_operators(program))


def _mpax(program: Program, tol: float) -> Entrant:
    optimize, problem = _by_mpax(program, tol)
    return compiled("MPAX", lambda: optimize(problem).primal_solution)


def _jaddle(program: Program, tol: float) -> Entrant:
    linear = jaddle.jaddle_linear.LP(*map(_whole(program).get, ("q", *"AbGh", "lb", "ub")))
    solver = jaddle.jaddle_linear.make_solver(
        lambda _: linear,
        primal_feasibility_tolerance=tol,
        dual_feasibility_tolerance=tol,
        dual_gap_tolerance=tol,
    )
    return compiled("jaddle", lambda: solver(()).solution.primal)


def _race(run: Run, program: Program) -> None:
    """The error is the worse of a row's violation and the objective's, against a run at 1e-7."""
    wanted = float(solve(program, method="first_order", tol=1e-7).check().value)

    def error(entrant: Entrant) -> float:
        x = np.asarray(entrant.run())
        return max(abs(objective(program, x) / wanted - 1), violation(program, x))

    def accurate(make: Callable[[Program, float], Entrant]) -> Entrant:
        """Each solver means something else by its tolerance, so halve it until the error is met."""
        for halvings in range(8):
            entrant = make(program, TOL / 2**halvings)
            if (miss := error(entrant)) <= TOL:
                break
        return entrant._replace(run=lambda: [(entrant.run(), miss)[1]])

    makers = (_ours, _mpax) if "P" in program else (_ours, _mpax, _jaddle)
    race(run._replace(turns=3), list(map(accurate, makers)), np.zeros(1), TOL, TOL)


def _random(run: Run, n: int, per_row: int) -> Program:
    A, G = (
        scipy.sparse.random_array(
            (n // 4, n), density=per_row / n, rng=run.rng, data_sampler=run.rng.normal
        ).tocsr()
        for _ in range(2)
    )
    x = run.rng.uniform(size=n)
    rows = {"A": A, "b": A @ x, "G": G, "h": G @ x + run.rng.uniform(size=n // 4)}
    return {"q": run.rng.normal(size=n), **rows, "lb": 0.0, "ub": 2.0}


def sparse_lp(run: Run, n: int, per_row: int) -> None:
    """VARIABLES,ENTRIES PER ROW: a random LP with half as many rows."""
    _race(run, _random(run, n, per_row))


def sparse_qp(run: Run, n: int, per_row: int) -> None:
    """VARIABLES,ENTRIES PER ROW: the same, with a singular quadratic term."""
    root = scipy.sparse.random_array((n // 2, n), density=2 / n, rng=run.rng)
    _race(run, _random(run, n, per_row) | {"P": (root.T @ root).tocsr()})


def _transport(run: Run, k: int) -> Program:
    sources, sinks = run.rng.uniform(size=(2, k, 2))
    ones, each = np.ones((1, k)), scipy.sparse.eye_array(k)
    A = scipy.sparse.vstack(
        [scipy.sparse.kron(each, ones, "csr"), scipy.sparse.kron(ones, each, "csr")]
    )
    masses = run.rng.uniform(1, 2, size=(2, k))
    cost = np.linalg.norm(sources[:, None] - sinks, axis=-1)
    return {
        "q": cost.ravel(),
        "A": A,
        "b": (masses / masses.mean(axis=1, keepdims=True)).ravel(),
        "lb": 0.0,
    }


def transport(run: Run, k: int) -> None:
    """SOURCES: a transport LP with as many sinks."""
    _race(run, _transport(run, k))


def transport_gradient(run: Run, k: int) -> None:
    """SOURCES: the same with the value's gradient, for time per step and the process's memory."""
    program = _transport(run, k)

    def value(q: jax.Array, b: jax.Array, A: cx.Operator) -> tuple[jax.Array, Any]:
        found = cx.lp(q, A=A, b=b, lb=0, tol=TOL)
        return found.value, (found.status, found.iterations)

    data = (program["q"], program["b"], cx.operator(program["A"]))
    entrant = compiled("", jax.grad(value, (0, 1), has_aux=True), *data)
    start = time.perf_counter()
    (plan, _), (status, steps) = entrant.run()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{run.title}: {cx.Status(status).name}, mass {jnp.sum(plan) / k:.4f}, {steps} steps of"
        f" {1e3 * seconds / int(steps):.2f} ms, arrays {entrant.peak_bytes / 1e6:.0f} MB,"
        f" process {peak / 1e3:.0f} MB"
    )


WORKLOADS = {
    "sparse-lp": (sparse_lp, ("2000,10", "20000,10", "200000,10")),
    "sparse-qp": (sparse_qp, ("2000,10", "20000,10", "200000,10")),
    "transport": (transport, ("100", "300")),
    "transport-gradient": (transport_gradient, ("316", "1000")),
}
