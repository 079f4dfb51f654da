"""The elastic net's objective, its test of optimality and its derivative."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.batching import one_by_one
from convexa.core.control import zero_unless
from convexa.core.dense import clamp, dot, epsilon, inner, largest, quotient
from convexa.core.implicit import finite_leaves, implicit_root, optimal_value
from convexa.core.inputs import default_tol
from convexa.core.operators import Products
from convexa.linalg import jacobians
from convexa.models import subsets

_STRIP = 2**17
_MOST_TERMS = 1000
"""The terms of Xw count up to this many times y: huge weights excuse no more."""


class Regression(NamedTuple):
    """½ Σ shares_i·(y − Xw − intercept)_i² + Σ l1_j·|w_j| + ½ Σ l2_j·w_j².

    `averaging` is `shares` if there is an intercept, and otherwise zero. `means` is Xᵀaveraging.
    """

    X: jax.Array | Products
    y: jax.Array
    shares: jax.Array
    averaging: jax.Array
    means: jax.Array
    l1: jax.Array
    l2: jax.Array

    def times(self, w: jax.Array) -> jax.Array:
        """Xw."""
        return self.X.times(w) if isinstance(self.X, Products) else dot(self.X, w)

    def centred(self, v: jax.Array) -> jax.Array:
        """What the best intercept leaves of v."""
        return v - inner(self.averaging, v)

    def correlations(self, r: jax.Array) -> jax.Array:
        """Xᵀ(shares·r)."""
        r = self.shares * r
        return self.X.flipped(r) if isinstance(self.X, Products) else dot(r, self.X)

    def residual(self, w: jax.Array) -> jax.Array:
        """y − Xw − intercept."""
        return self.centred(self.y - self.times(w))

    def pull(self, w: jax.Array, r: jax.Array) -> jax.Array:
        """Minus the gradient of the smooth terms."""
        return self.correlations(r) - self.means * inner(self.shares, r) - self.l2 * w

    def curvature(self, v: jax.Array) -> jax.Array:
        """Their Hessian times v."""
        return -self.pull(v, -self.centred(self.times(v)))

    def _by_strips(self, chosen: jax.Array, use: Callable[..., jax.Array]) -> jax.Array:
        """`use(these columns, centred; shares)` for each strip of rows, which stays in cache."""
        X, m = self.X, len(self.y)
        assert not isinstance(X, Products)
        count = -(-m // max(_STRIP // len(chosen), len(chosen)))
        rows = jnp.arange(-(-m // count) * count, dtype=jnp.int32).reshape(count, -1)

        def strip(rows: jax.Array) -> jax.Array:
            places = (jnp.minimum(rows, m - 1)[:, None], chosen[None, :])
            columns = X.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return use(
                columns - self.means[chosen][None, :],
                self.shares.at[rows].get(mode="fill", fill_value=0),
            )

        return jax.lax.map(strip, rows)

    def block(self, chosen: jax.Array) -> jax.Array:
        """These rows and columns of their Hessian."""

        def gram(columns: jax.Array, shares: jax.Array) -> jax.Array:
            columns *= jnp.sqrt(shares)[:, None]
            return dot(columns.T, columns)

        return jnp.sum(self._by_strips(chosen, gram), axis=0) + jnp.diag(self.l2[chosen])

    def residual_of(self, chosen: jax.Array, w: jax.Array) -> jax.Array:
        """`residual`, where these are the only weights that are not zero."""
        fitted = self._by_strips(chosen, lambda columns, _: jnp.sum(columns * w[None, :], axis=1))
        return self.centred(self.y) - fitted.ravel()[: len(self.y)]

    def spreads(self) -> jax.Array:
        """Each centred column's mean square, or zero if it is constant. A function's are rough."""
        if isinstance(self.X, Products):
            about_zero = self.X.T.squares(jnp.sqrt(self.shares))
            squares = jnp.maximum(
                about_zero - self.means**2, 0 if self.X.stored else about_zero / 100
            )
            squares = jnp.maximum(squares, 32 * epsilon(squares) * about_zero)
        else:
            squares = jnp.sum(self.shares[:, None] * (self.X - self.means[None, :]) ** 2, axis=0)
        return jnp.where(squares <= (32 * epsilon(squares) * self.means) ** 2, 0, squares)

    def value(self, w: jax.Array, r: jax.Array) -> jax.Array:
        """The objective."""
        return inner(self.shares * r, r) / 2 + jnp.sum(self.l1 * jnp.abs(w) + self.l2 * w * w / 2)


def violations(w: jax.Array, pull: jax.Array, l1: jax.Array) -> jax.Array:
    """How far each pull is from what the penalty can balance."""
    return pull - jnp.where(w == 0, clamp(pull, -l1, l1), l1 * jnp.sign(w))


def judge(
    problem: Regression, sizes: jax.Array, w: jax.Array, r: jax.Array, pull: jax.Array
) -> jax.Array:
    """The relative duality gap, or the worst feature's violation, beyond the pulls' rounding error.

    `sizes` are the roots of the Hessian's diagonal.
    """
    y, l1 = problem.centred(problem.y), problem.l1
    scale = jnp.sqrt(inner(problem.shares * y, y))
    terms = scale + jnp.minimum(inner(sizes, jnp.abs(w)), _MOST_TERMS * scale)
    rounding, off = 4 * epsilon(w) * sizes * terms, jnp.where(sizes > 0, violations(w, pull, l1), 0)
    # Rounding error may not excuse so much that the penalty no longer tells the features apart.
    rounding = jnp.where(
        l1 > 0, jnp.minimum(rounding, jnp.maximum(l1 / 16, rounding / 64)), rounding
    )
    off -= clamp(off, -rounding, rounding)
    # The residual, shrunk until no pull passes its penalty, is a feasible point of the dual.
    shrink = 1 / (1 + jnp.max(quotient(jnp.where(off * pull > 0, jnp.abs(off), 0), l1)))
    squares = inner(problem.shares * r, r) + inner(problem.l2 * w, w)
    gap = (1 - shrink) ** 2 * squares / 2 + jnp.sum(
        (1 - shrink) * l1 * jnp.abs(w) - shrink * w * off
    )
    return jnp.maximum(
        quotient(jnp.abs(gap), problem.value(w, r) + epsilon(w) * scale**2),
        largest(quotient(off, sizes * scale)),
    )


class _Support(NamedTuple):
    signs: jax.Array
    active: jax.Array


def _condition(w: jax.Array, problem: Regression, support: _Support) -> jax.Array:
    kept = jnp.where(support.active, w, 0)
    return jnp.where(
        support.active, problem.l1 * support.signs - problem.pull(kept, problem.residual(kept)), w
    )


def _on_support(problem: Regression, active: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.where(active, problem.curvature(jnp.where(active, v, 0)), 0)


@one_by_one
def _solve(problem: Regression, active: jax.Array, rhs: jax.Array) -> jax.Array:
    times = Partial(_on_support, problem, active)
    if not isinstance(problem.X, Products):
        return subsets.solve_on(active, lambda chosen, _: problem.block(chosen), times, rhs)
    units = jnp.where(active, jax.lax.rsqrt(problem.spreads() + problem.l2), 0)
    tol = jnp.asarray(default_tol(rhs.dtype), rhs.dtype)
    return units * jacobians.solve(
        Partial(_balanced, times, units), units * rhs, tol, jnp.any(active), symmetric=True
    )


def _balanced(times: Partial, units: jax.Array) -> Partial:
    return Partial(
        lambda times, units, v: jnp.where(units > 0, units * times(units * v), v), times, units
    )


def _inverse(
    w: jax.Array, problem: Regression, support: _Support
) -> Callable[[jax.Array], jax.Array]:
    return lambda rhs: jnp.where(support.active, _solve(problem, support.active, rhs), rhs)


def _lagrangian(w: jax.Array, problem: Regression, support: _Support) -> jax.Array:
    return problem.value(w, problem.residual(w))


def differentiable(
    problem: Regression, w: jax.Array, value: jax.Array, sizes: jax.Array, found: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """w, the intercept and the value as functions of the problem. The support keeps its signs."""
    problem = finite_leaves(problem)
    w, value = zero_unless(found, (w, value))
    support = _Support(jnp.sign(w), (w != 0) | found & (problem.l1 == 0) & (sizes > 0))
    w = implicit_root(_condition, _inverse, w, problem, support, found)
    intercept = inner(problem.averaging, problem.y) - inner(problem.means, w)
    return w, intercept, optimal_value(_lagrangian, value, w, problem, support)
