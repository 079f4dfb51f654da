"""An SVM's derivatives: free support vectors stay on the margin, and the rest at their limits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.batching import one_by_one
from convexa.core.control import zero_unless
from convexa.core.dense import dot, epsilon, inner, largest, quotient
from convexa.core.implicit import finite_part, implicit_root, optimal_value
from convexa.core.slopes import with_slope
from convexa.core.status import Status, has_answer
from convexa.models import subsets
from convexa.models.dual import Fit, Task, centred
from convexa.models.gram import Gram
from convexa.models.pairs import Point
from convexa.programs import derivative, problem
from convexa.programs.data import Data

Root = tuple[jax.Array, jax.Array]


class Roles(NamedTuple):
    """Each sample's label, and whether it is on the margin or inside it."""

    y: jax.Array
    free: jax.Array
    inside: jax.Array
    found: jax.Array

    @classmethod
    def of(cls, task: Task, fit: Fit) -> Roles:
        point, found = fit.point, has_answer(fit.status)
        weights = jnp.abs(point.alpha)
        noise = 16 * epsilon(weights) * largest(weights)
        # Multipliers that only rounding error keeps off their limits would pin the bias.
        free = point.free & jnp.any(jnp.minimum(weights, task.C - weights) > noise)
        inside = jnp.where(
            task.C > 0, weights > task.C / 2, task.y * (point.pull - fit.weights[-1]) > 0
        )
        return cls(task.y, free & found, inside & ~free & found, found)

    @property
    def used(self) -> jax.Array:
        """The samples whose multipliers are not zero, or would not be at a higher price."""
        return self.free | self.inside

    def signed(self, alpha: jax.Array, C: jax.Array) -> jax.Array:
        """All the multipliers, given the free ones."""
        return jnp.where(self.free, alpha, self.y * jnp.where(self.inside, C, 0))

    def bias(self, pinned: jax.Array, pull: jax.Array, task: Task) -> jax.Array:
        """With no free support vector the bias is the middle of an interval."""
        alpha = self.signed(0 * pull, task.C)
        return jnp.where(jnp.any(self.free), pinned, Point(alpha, pull, *task.limits()).bias())


class Answer(NamedTuple):
    """Signed multipliers, the linear route's w, the bias, the value and ‖w‖², with derivatives."""

    alpha: jax.Array
    w: jax.Array | None
    bias: jax.Array
    value: jax.Array
    squared_norm: jax.Array


def _optimum(task: Task, fit: Fit, squared_norm: jax.Array) -> jax.Array:
    """At the optimum the dual's value is the more exact: C magnifies the primal's error."""
    alpha, pull, *_ = fit.point
    primal = task.value(squared_norm, task.y * (pull - fit.weights[-1]))
    paid = jnp.where(fit.point.free | (alpha == 0), 0, alpha * (pull - fit.weights[-1]))
    return jnp.where(fit.status == Status.SOLVED.value, squared_norm / 2 + jnp.sum(paid), primal)


def of_primal(Z: jax.Array, task: Task, fit: Fit) -> Answer:
    """The linear SVM is a quadratic program with soft rows."""
    fixed, theta = jax.lax.stop_gradient(task), fit.weights
    roles, zero = Roles.of(fixed, fit), jnp.zeros_like(theta)
    P = jnp.diag(jnp.ones_like(theta).at[-1].set(0))
    prices = jnp.where(task.C >= 0, task.C, 0)
    data = Data(P, zero, Z[:0], zero[:0], -Z, -jnp.ones_like(task.y), None, None, prices, zero[0])
    point = problem.Point(
        theta,
        jnp.where(roles.free, jnp.abs(fit.point.alpha), roles.inside.astype(Z.dtype)),
        roles.free,
    )
    value = _optimum(fixed, fit, inner(theta[:-1], theta[:-1]))
    theta, weights, value = derivative.differentiable(
        data, None, problem.Outcome(point, value, fit.residual, fit.status)
    )
    w = theta[:-1]
    bias = roles.bias(theta[-1], task.y * (1 - dot(Z[:, :-1], w)), fixed)
    return Answer(task.y * weights, w, bias, value, inner(w, w))


def _condition(root: Root, data: tuple[Gram, jax.Array], roles: Roles) -> Root:
    (gram, C), (alpha, bias) = data, root
    signed = roles.signed(alpha, C)
    excess = gram.sums(gram.X, signed, roles.used, roles.free) + bias - roles.y
    return jnp.where(roles.free, excess, alpha), jnp.where(
        jnp.any(roles.free), jnp.sum(signed), bias
    )


def _without_mean(free: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.where(free, v - quotient(jnp.sum(v, where=free), jnp.sum(free, dtype=v.dtype)), 0)


def _balanced_product(gram: Gram, free: jax.Array, v: jax.Array) -> jax.Array:
    return _without_mean(free, gram.times(_without_mean(free, v)))


@one_by_one
def _solve(gram: Gram, free: jax.Array, rhs: Root) -> Root:
    """K·dα + db = top and Σdα = bottom: an even share of bottom, and a part that sums to zero."""
    top, bottom = rhs
    mean = quotient(free.astype(rhs[0].dtype), jnp.sum(free, dtype=rhs[0].dtype))
    means = gram.times(mean)
    balanced = subsets.solve_on(
        free,
        lambda chosen, live: centred(gram.block(chosen), live),
        Partial(_balanced_product, gram, free),
        _without_mean(free, top - bottom * means),
    )
    move = bottom * mean + _without_mean(free, balanced)
    return jnp.where(free, move, top), jnp.where(
        jnp.any(free), inner(mean, top) - inner(means, move), bottom
    )


def _inverse(root: Root, data: tuple[Gram, jax.Array], roles: Roles) -> Callable[[Root], Root]:
    return lambda rhs: _solve(data[0], roles.free, rhs)


def _lagrangian(root: Root, data: tuple[Gram, jax.Array], roles: Roles) -> jax.Array:
    gram, alpha = data[0], roles.signed(root[0], data[1])
    return inner(alpha, roles.y - root[1] - gram.sums(gram.X, alpha, roles.used, roles.used) / 2)


def of_dual(gram: Gram, task: Task, fit: Fit) -> Answer:
    """Differentiate the free support vectors' linear system."""
    fixed = jax.lax.stop_gradient(task)
    roles, data = Roles.of(fixed, fit), (gram, finite_part(task.C))
    alpha, pull, bias = zero_unless(roles.found, (*fit.point[:2], fit.weights[-1]))
    root = implicit_root(
        _condition,
        _inverse,
        (jnp.where(roles.free, alpha, 0), bias),
        data,
        roles,
        roles.found,
        recompute=True,
    )
    squared_norm, alpha = inner(alpha, task.y - pull), roles.signed(root[0], data[1])

    # The bias that is not pinned lies midway between two samples' pulls.
    point = Point(roles.signed(0 * pull, fixed.C), pull, *fixed.limits())
    ends = jnp.stack([jnp.argmax(point.rising()), jnp.argmin(point.falling())])
    moving = pull.at[ends].set(with_slope(pull[ends], -gram.sums(gram.X[ends], alpha, roles.used)))
    bias = roles.bias(root[1], moving, fixed)
    value = zero_unless(roles.found, _optimum(fixed, fit, squared_norm))
    value = optimal_value(_lagrangian, value, (root[0], bias), data, roles, recompute=True)
    squared_norm = with_slope(
        squared_norm, inner(alpha, gram.sums(gram.X, alpha, roles.used, roles.used))
    )
    return Answer(alpha, None, bias, value, squared_norm)
