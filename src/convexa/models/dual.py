"""Fit an SVM through its dual, in rounds of pair steps on a working set."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import sharing
from convexa.core.control import choose, when
from convexa.core.dense import (
    dot,
    epsilon,
    inner,
    is_positive_definite,
    largest,
    noise,
    norm,
    quotient,
)
from convexa.core.loop import Log, Snapshot, final_status, iterate
from convexa.core.status import RUNNING, Status, first_status
from convexa.models import pairs, subsets
from convexa.models.gram import Gram, Rough
from convexa.models.kernels import RBF, Pairwise, Precomputed
from convexa.models.pairs import Point

_ROUNDS = 5000
_CHEAP = 128
_SAMPLED = 256
"""The order of the part of a user's kernel matrix that is tested for a negative eigenvalue."""


class Task(NamedTuple):
    """Labels of ±1, prices, a start or `None`, the options, and the status of bad input."""

    y: jax.Array
    C: jax.Array
    init: jax.Array | None
    tol: jax.Array
    max_iter: jax.Array
    fault: jax.Array

    def limits(self) -> tuple[jax.Array, jax.Array]:
        """Of the signed multipliers."""
        return jnp.where(self.y > 0, 0, -self.C), jnp.where(self.y > 0, self.C, 0)

    def start(self) -> jax.Array:
        """Multipliers within their limits, with the heavier class scaled down to balance."""
        if self.init is None:
            return jnp.zeros_like(self.y)
        weights = jnp.clip(jnp.nan_to_num(self.init, posinf=0), 0, self.C)
        own = jnp.where(
            self.y > 0, jnp.sum(weights, where=self.y > 0), jnp.sum(weights, where=self.y < 0)
        )
        share = quotient(jnp.min(own), own)
        return weights * jnp.where(share > 1 - 16 * epsilon(share), 1, share)

    def value(self, squared_norm: jax.Array, shortfall: jax.Array) -> jax.Array:
        """½‖w‖² + Σ C_i ξ_i, given each sample's 1 − y·f(x)."""
        return squared_norm / 2 + inner(
            jnp.where(jnp.inf > self.C, self.C, 0), jnp.maximum(shortfall, 0)
        )


class Fit(NamedTuple):
    """What either route finds. `weights` has the linear route's w, and then the bias."""

    point: Point
    weights: jax.Array
    residual: jax.Array
    status: jax.Array


def noise_cap(like: jax.Array) -> float:
    """The most rounding error that a decision value may hold."""
    return 2e-2 if like.dtype.itemsize == 4 else 1e-4


class _State(NamedTuple):
    """An iterate, whose pull is exact at `anchor` and has moved by rough products since.

    Attributes:
        error: About how far that has taken it from the truth.
        kept: The samples that stay in the working set.
        effort: The work since the residual was `mark`, in entries of K.
        polished: Whether the last step was Newton's.
    """

    point: Point
    anchor: tuple[jax.Array, jax.Array]
    error: jax.Array
    kept: jax.Array
    effort: jax.Array
    mark: jax.Array
    polished: jax.Array
    residual: jax.Array
    status: jax.Array


def _working_set(state: _State, size: int) -> tuple[jax.Array, jax.Array]:
    """The kept samples and the worst of the rest, and about the violation that is left outside."""
    point, gap = state.point, state.point.violation()
    level = jnp.where(jnp.any(state.kept), jnp.mean(point.pull, where=state.kept), point.bias())
    above, below = point.rising() - level, level - point.falling()
    # The very worst are alike, so a random factor spreads the choice.
    score = (
        jnp.maximum(above, below) / gap * (1 + jnp.roll(noise(1, above)[0], jnp.argmax(above)) / 2)
    )
    score = (
        jnp.where(state.kept, 1e3, score)
        .at[jnp.stack([jnp.argmax(above), jnp.argmax(below)])]
        .set(1e4)
    )
    chosen = lax.top_k(score.astype(jnp.float32), size)[1]
    return chosen, jnp.max(score.at[chosen].set(0)) * gap


def _pair_steps(rough: Rough, state: _State, target: jax.Array) -> tuple[_State, jax.Array]:
    """Returns the new multipliers apart."""
    point, n, gap = state.point, len(state.kept), state.point.violation()
    target = jnp.maximum(target / 2, gap / 3e3)
    if rough.held is not None:
        alpha, steps = pairs.ascend(rough.held, rough.unit, point, target, 8 * n)
        return state._replace(effort=state.effort + n * steps.astype(gap.dtype)), alpha
    size = min(max(n // 5, 1024), subsets.LARGEST, n)
    chosen, outside = _working_set(state, size)
    part = jax.tree.map(lambda array: array[chosen], point)
    target = jnp.clip(outside / 10, target, gap / 4)
    alpha, steps = pairs.ascend(rough.block(chosen), rough.unit, part, target, 8 * size)
    free = part._replace(alpha=alpha).free
    newest = free & (lax.cumsum(free.astype(jnp.int32), reverse=True) <= size * 3 // 4)
    work = size * (steps.astype(gap.dtype) + size) + n * jnp.sum(
        alpha != part.alpha, dtype=gap.dtype
    )
    state = state._replace(
        kept=jnp.zeros_like(state.kept).at[chosen].set(newest), effort=state.effort + work
    )
    return state, point.alpha.at[chosen].set(alpha)


def centred(K: jax.Array, live: jax.Array) -> jax.Array:
    """K on the vectors that sum to zero. Its live rows' sum is made an ordinary eigenvector."""
    mean = quotient(live.astype(K.dtype), jnp.sum(live, dtype=K.dtype))
    means = dot(K, mean)
    lift = inner(mean, jnp.diagonal(K)) * jnp.max(mean)
    return K - means[:, None] - means[None, :] + (inner(mean, means) + jnp.where(lift > 0, lift, 1))


def _newton_step(gram: Gram, point: Point) -> jax.Array:
    """The best multipliers that differ only in the free ones. Pair steps crawl where K is flat."""
    order, count = subsets.members(point.free)

    def on_face(size: int) -> jax.Array:
        chosen, live = order[:size], subsets.is_among(count, size)
        alpha, pull, lower, upper = jax.tree.map(lambda array: array[chosen], point)
        K, pull = gram.block(chosen), pull - jnp.mean(pull, where=live)
        inverse = subsets.damped_inverse(K + jnp.max(jnp.diagonal(K)), live)
        sums = jnp.sum(inverse, axis=1)
        new = subsets.descend_face(
            inverse - jnp.outer(sums, sums / jnp.sum(sums)), pull, alpha, lower, upper
        )
        # Rounding error upsets the balance, which the multiplier with the most room restores.
        room = jnp.where(live, jnp.minimum(new - lower, upper - new), -1)
        new = new.at[jnp.argmax(room)].add(-jnp.sum(new - alpha, where=live))
        move = jnp.where(live, new - alpha, 0)
        sound = (inner(move, pull - dot(K, move) / 2) > 0) & jnp.all(
            (lower <= new) & (new <= upper)
        )
        return point.alpha.at[jnp.where(live & sound, chosen, len(order))].set(new, mode="drop")

    return subsets.by_size(count, len(order), on_face)


def _rounding(sizes: jax.Array, alpha: jax.Array) -> jax.Array:
    """About the error of K·alpha, if that of K's entries is one."""
    return jnp.sqrt(jnp.max(sizes)) * norm(alpha * jnp.sqrt(sizes))


def _judged(sizes: jax.Array, task: Task, state: _State) -> _State:
    alpha, eps = state.point.alpha, epsilon(sizes)
    residual = (
        (state.point.violation() + state.error) * task.tol / _target(sizes, task, state.point)
    )
    blurred = eps * _rounding(jnp.where(alpha != 0, sizes, 0), alpha) > noise_cap(alpha)
    hard, count = jnp.where(jnp.inf == task.C, alpha, 0), jnp.sum(state.point.free)
    # Where Newton's step is cheap it comes last, and takes the error from `tol` down to rounding.
    unpolished = ~state.polished & (count > 1) & (count <= _CHEAP) & (residual > 1e3 * eps)
    status = first_status(
        (~jnp.isfinite(jnp.sum(state.point.pull)), Status.INVALID_INPUT),
        (blurred & (largest(hard) > 100 * largest(alpha - hard)), Status.INFEASIBLE),
        (blurred & (residual <= task.tol), Status.NOT_CONVERGED),
        ((residual <= task.tol) & ~unpolished, Status.SOLVED),
    )
    gained = residual < state.mark / 8
    effort, mark = jnp.where(gained, 0, state.effort), jnp.where(gained, residual, state.mark)
    return state._replace(residual=residual, status=status, effort=effort, mark=mark)


def _target(sizes: jax.Array, task: Task, point: Point) -> jax.Array:
    """`tol`, or the least change in a pull that rounding allows."""
    steps = jnp.abs(point.alpha) * sizes + jnp.abs(point.pull)
    return jnp.maximum(task.tol, 4 * epsilon(sizes) * jnp.max(steps, where=point.free, initial=1))


def _refreshed(gram: Gram, sizes: jax.Array, task: Task, state: _State) -> _State:
    """Take the pull from the anchor, or afresh if the way from there is the longer."""
    alpha, (before, pull) = state.point.alpha, state.anchor
    afresh = _rounding(sizes, before) > 2 * _rounding(sizes, alpha)
    pull = jnp.where(afresh, task.y, pull) - gram.times(alpha - jnp.where(afresh, 0, before))
    return state._replace(
        point=state.point._replace(pull=pull), anchor=(alpha, pull), error=0 * state.error
    )


def _round(rough: Rough, sizes: jax.Array, task: Task, state: _State) -> _State:
    point, count = state.point, jnp.sum(state.point.free, dtype=sizes.dtype)
    target = _target(sizes, task, point)
    # Newton's step is due once pair steps have cost as much as it would, and gained little.
    due = (state.effort > count**3 / 2 + 2e5) | (state.residual <= task.tol)
    due |= (count <= _CHEAP) & (state.residual < 1e-2) & (state.effort == 0)
    due &= (count > 1) & (count <= subsets.LARGEST) & ~state.polished
    state, alpha = lax.cond(
        due,
        lambda: (state._replace(effort=0 * state.effort), _newton_step(rough.gram, point)),
        lambda: _pair_steps(rough, state, target),
    )
    move = alpha - point.alpha
    point = point._replace(alpha=alpha, pull=point.pull - rough.times(move))
    if sizes.dtype == jnp.float32:  # Nothing is more exact, so only the error of a detour counts.
        detour = _rounding(sizes, state.anchor[0]) > 8 * _rounding(sizes, alpha)
        farther = _rounding(sizes, alpha) > _rounding(sizes, state.anchor[0])
        state, stale = state._replace(anchor=choose(farther, point[:2], state.anchor)), detour
    else:
        state = state._replace(error=state.error + pairs.ROUGHNESS * _rounding(sizes, move))
        stale = state.error > jnp.maximum(target / 4, point.violation() / 8)
    state = state._replace(point=point, polished=due)
    return _judged(
        sizes, task, when(stale, lambda: _refreshed(rough.gram, sizes, task, state), state)
    )


def _is_indefinite(gram: Gram, sizes: jax.Array, alpha: jax.Array) -> jax.Array:
    size = min(len(alpha), _SAMPLED)
    chosen = lax.top_k(jnp.abs(alpha).astype(jnp.float32), size)[1]
    shift = 1e-3 * sizes[chosen] + 1e-6 * jnp.max(sizes) + jnp.finfo(sizes.dtype).tiny
    return ~is_positive_definite(gram.block(chosen) + jnp.diag(shift))


def _clashes(gram: Gram, task: Task, point: Point) -> jax.Array:
    """Whether the heaviest sample has a twin in the other class. Only that defeats an RBF."""
    i = jnp.argmax(jnp.abs(point.alpha))
    twins = jnp.all(
        (gram.X[i][None, :] == gram.X) | (jnp.broadcast_to(gram.kernel.gamma, gram.X.shape) == 0),
        axis=1,
    )
    return jnp.any(twins & (task.y != task.y[i]) & (jnp.inf == task.C))


def _solve(rough: Rough, rest: tuple[jax.Array, Task, Log]) -> tuple[Fit, Log]:
    gram, (sizes, task, log) = rough.gram, rest
    alpha, zero = task.y * task.start(), jnp.zeros_like(task.tol)
    point = Point(alpha, task.y, *task.limits())
    if task.init is not None:  # A start that is worse than none is dropped.
        pushed = gram.times(alpha)
        good = inner(alpha, task.y - pushed / 2) > 0
        point = point._replace(
            alpha=jnp.where(good, alpha, 0), pull=task.y - jnp.where(good, pushed, 0)
        )
    state = _State(
        point,
        point[:2],
        zero,
        alpha > jnp.inf,
        zero,
        zero + jnp.inf,
        jnp.bool(False),
        zero,
        task.fault,
    )
    state = _judged(sizes, task, state)
    state = state._replace(status=jnp.where(task.fault == RUNNING, state.status, task.fault))

    def observe(state: _State) -> Snapshot:
        alpha, pull, *_ = state.point
        value = task.value(inner(alpha, task.y - pull), task.y * (pull - state.point.bias()))
        return Snapshot(value, state.residual, alpha * task.y)

    advance = functools.partial(_round, rough, sizes, task)
    state, log = iterate(advance, state, observe, log, jnp.minimum(task.max_iter, _ROUNDS))
    status = final_status(state.status, log, task.max_iter)
    if isinstance(gram.kernel, RBF):
        status = jnp.where(
            (status == Status.INFEASIBLE.value) & ~_clashes(gram, task, state.point),
            Status.NOT_CONVERGED.value,
            status,
        )
    if isinstance(gram.kernel, Precomputed | Pairwise):
        check = functools.partial(_is_indefinite, gram, sizes, state.point.alpha)
        status = jnp.where(
            when(task.fault == RUNNING, check, jnp.bool(False)), Status.NOT_CONVEX.value, status
        )
    return Fit(state.point, state.point.bias()[None], state.residual, status), log


def solve(gram: Gram, sizes: jax.Array, task: Task, log: Log) -> tuple[Fit, Log]:
    """Fit, without derivatives. `sizes` is K's diagonal. A batch that shares K computes it once."""
    return sharing(Rough.of, _solve)((gram, sizes), (sizes, task, log))
