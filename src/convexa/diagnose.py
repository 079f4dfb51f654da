"""Find out what kind of problem you have."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.closure import vector_like
from convexa.core.control import nan_unless
from convexa.core.dense import diagonal, epsilon, inner, largest, power_of_two, rescale
from convexa.core.eigen import eigh
from convexa.core.formula import formula, square
from convexa.core.inputs import Array
from convexa.core.operators import as_operator, is_operator
from convexa.core.status import first_status
from convexa.descent.problem import Problem
from convexa.descent.regions import Free
from convexa.descent.task import Task
from convexa.linalg.jacobians import materialise
from convexa.linalg.spectrum import extremes, lowest_direction
from convexa.linalg.system import identity, positive


class Curvature(NamedTuple):
    """The least and the greatest eigenvalue, and what they mean for gradient descent."""

    mu: jax.Array
    L: jax.Array

    @property
    def kappa(self) -> jax.Array:
        """The condition number L/μ, or infinity if μ is not positive."""
        return jnp.where(self.mu <= 0, jnp.inf, self.L / self.mu)

    @property
    def stable_step(self) -> jax.Array:
        """2/L: every longer fixed step diverges."""
        return jnp.where(self.L <= 0, jnp.inf, 2 / self.L)

    @property
    def best_step(self) -> jax.Array:
        """2/(L + μ), the fastest fixed step. It is NaN unless μ is positive."""
        return jnp.where(self.mu > 0, 2 / (self.L + self.mu), jnp.nan)


def curvature(f: Any, x: Any = None, *, args: tuple[Any, ...] = (), steps: int = 256) -> Curvature:
    """μ and L of a symmetric matrix or operator, or of the Hessian of f(x, *args) at x.

    They are exact for an array, and for anything of order `steps` or less. Otherwise they come from
    that many Lanczos steps, which err inwards: L is found quickly, and a small μ slowly. They carry
    no derivative.

    Example:
        >>> found = cx.diagnose.curvature(lambda x: x[0] ** 2 + 4 * x[1] ** 2, [1, 1])
        >>> print(found.kappa, found.best_step)
        4.0 0.2
    """
    steps = inputs.static_count("steps", steps, 1)
    if x is not None:
        task = Task.of(f, x, args, False)
        return _of_function(*lax.stop_gradient((Problem(task.objective(), Free()), task.x0)), steps)
    if not is_operator(f):
        return Curvature(*_of_array(f))
    A = as_operator("f", f)
    if A.shape is None:
        raise ValueError("give x for an objective, or cx.operator(f, shape=(n, n)) for a product")
    inputs.require_shape("f", A, A.shape[:1] * 2, "as it is symmetric")
    like = A.promote("x", jnp.zeros(A.shape[0], bool))[0]
    return _of_products(lax.stop_gradient(A.bind(vector_like(like))), like, steps)


@formula()
def _of_array(f: Array) -> tuple[jax.Array, jax.Array]:
    matrix = lax.stop_gradient(square("f", f))
    values = jnp.where(jnp.isfinite(largest(matrix)), eigh(matrix)[0], jnp.nan)
    return jnp.min(values), jnp.max(values)


@devices.solver("steps")
def _of_products(times: Partial, like: jax.Array, steps: int) -> Curvature:
    if len(like) <= steps:
        return Curvature(*_of_array(materialise(times, like)))
    ends = jnp.stack(extremes(times, Partial(identity), like, steps))
    return Curvature(*jnp.where(jnp.isfinite(largest(times(jnp.ones_like(like)))), ends, jnp.nan))


@devices.solver("steps")
def _of_function(problem: Problem, x: jax.Array, steps: int) -> Curvature:
    return _of_products(problem.curvature(x), x, steps)


class Definiteness(enum.IntEnum):
    """The signs that xᵀAx takes. The zero matrix is `POSITIVE_SEMIDEFINITE`."""

    POSITIVE_DEFINITE = 0
    POSITIVE_SEMIDEFINITE = 1
    NEGATIVE_DEFINITE = 2
    NEGATIVE_SEMIDEFINITE = 3
    INDEFINITE = 4
    INVALID_INPUT = 5

    @classmethod
    def _missing_(cls, value: object) -> Definiteness | None:
        return next((kind for kind in cls if kind == value), None)


@formula()
def definiteness(A: Array) -> jax.Array:
    """A `Definiteness` code. An eigenvalue is zero if it is rounding error at a unit diagonal.

    Example:
        >>> cx.diagnose.Definiteness(cx.diagnose.definiteness([[1, 1], [1, 1]])).name
        'POSITIVE_SEMIDEFINITE'
    """
    A = lax.stop_gradient(square("A", A))
    units = power_of_two(lax.rsqrt(positive(jnp.abs(diagonal(A)))))
    values, _ = eigh(rescale(units, A, units))
    zero = 4 * len(A) ** 0.5 * epsilon(A) * largest(values)
    low, high = jnp.min(values), jnp.max(values)
    return first_status(
        (~jnp.isfinite(largest(A)), Definiteness.INVALID_INPUT),
        (jnp.any((diagonal(A) == 0)[:, None] & (A != 0)), Definiteness.INDEFINITE),
        (low > zero, Definiteness.POSITIVE_DEFINITE),
        (low >= -zero, Definiteness.POSITIVE_SEMIDEFINITE),
        (high < -zero, Definiteness.NEGATIVE_DEFINITE),
        (high <= zero, Definiteness.NEGATIVE_SEMIDEFINITE),
        otherwise=Definiteness.INDEFINITE,
    )


class Witness(NamedTuple):
    """Two points at which a condition of convexity fails by `violation`, or NaN if none was found.

    Finding none proves nothing.
    """

    found: jax.Array
    x: Any
    y: Any
    violation: jax.Array


def nonconvexity(
    f: Callable[..., Any],
    lb: Any,
    ub: Any,
    *,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    condition: str = "tangent",
    samples: int = 1024,
) -> Witness:
    """Search the box lb ≤ x ≤ ub for a pair of points that shows f(x, *args) not to be convex.

    Args:
        lb: A pytree like x.
        ub: One number, or a pytree like x.
        condition: `"chord"`, f((x + y)/2) ≤ (f(x) + f(y))/2; `"tangent"`,
            f(x) + ∇f(x)ᵀ(y − x) ≤ f(y); or `"hessian"`, (y − x)ᵀ∇²f(x)(y − x) ≥ 0.
        samples: How many pairs to try. Each y is steered towards x's least curvature.

    Example:
        >>> print(cx.diagnose.nonconvexity(jnp.sin, 0.0, 4.0, key=jax.random.key(0)).found)
        True
    """
    inputs.one_of("condition", condition, "chord", "tangent", "hessian")
    task, samples = Task.of(f, lb, args, False), inputs.static_count("samples", samples, 1)
    data = lax.stop_gradient((Problem(task.objective(), Free()), task.x0, task.per_entry("ub", ub)))
    found, x, y, violation = _search(*data, inputs.random_key(key), condition, samples)
    return Witness(found, task.layout.restore(x), task.layout.restore(y), violation)


@devices.solver("condition", "samples")
def _search(
    problem: Problem, lb: jax.Array, ub: jax.Array, key: jax.Array, condition: str, samples: int
) -> Witness:
    def pair(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        shares = jax.random.uniform(jax.random.fold_in(key, number), (2, len(lb)), lb.dtype)
        x, y = lb + shares[0] * (ub - lb), lb + shares[1] * (ub - lb)
        # One bad direction among many good ones is never met by chance.
        times = problem.curvature(x)
        steered = (ub - lb) * lowest_direction(
            lambda v: (ub - lb) * times((ub - lb) * v), shares[1]
        )
        room = jnp.min(
            jnp.where(steered == 0, jnp.inf, (jnp.where(steered > 0, ub, lb) - x) / steered)
        )
        y = jnp.where((number % 2 == 0) & jnp.isfinite(room), x + room * steered, y)
        return x, x + (y - x) * 0.25 ** (number // 2 % 3).astype(x.dtype)

    def violation(number: jax.Array, trim: jax.Array | float = 0.0) -> jax.Array:
        x, y = pair(number)
        x, y = x + trim * (y - x), y - trim * (y - x)
        start, end, move = problem.at(x), problem.at(y), y - x
        sizes = jnp.abs(start.value) + jnp.abs(end.value)
        sizes += inner(jnp.abs(start.gradient) + jnp.abs(end.gradient), jnp.abs(x) + jnp.abs(y))
        if condition == "chord":
            excess = problem.value(x + move / 2) - (start.value + end.value) / 2
        elif condition == "tangent":
            excess = start.value + inner(start.gradient, move) - end.value
        else:
            excess = -inner(move, problem.curvature(x)(move))
        return jnp.where(jnp.isfinite(excess) & (excess > 256 * epsilon(x) * sizes), excess, 0)

    def rounding(number: jax.Array) -> jax.Array:
        """Terms that cancel inside f leave a roughness along the chord, which differences show."""
        x, y = pair(number)

        def along(t: jax.Array) -> jax.Array:
            return problem.value(x + t * (y - x))

        parts = {
            "chord": [along],
            "tangent": [along, jax.grad(along)],
            "hessian": [jax.grad(jax.grad(along))],
        }
        places = jnp.linspace(0, 1, 257, dtype=x.dtype)
        return 8 * largest(
            jnp.diff(jnp.stack([lax.map(part, places) for part in parts[condition]]), 4)
        )

    violations = lax.map(
        violation, jnp.arange(samples, dtype=jnp.int32), batch_size=min(samples, 32)
    )
    violations, numbers = lax.top_k(violations, min(samples, 16))
    # A real violation outlasts a slight shortening of the chord, and a stray rounding does not.
    trims = jnp.linspace(0.004, 0.04, 8, dtype=lb.dtype)
    lasting = lax.map(
        lambda number: jnp.min(jax.vmap(violation, (None, 0))(number, trims)), numbers
    )
    violations = jnp.where(lasting > jax.vmap(rounding)(numbers), violations, 0)
    worst = jnp.argmax(violations)
    found = violations[worst] > 0
    return Witness(found, *nan_unless(found, (*pair(numbers[worst]), violations[worst])))
