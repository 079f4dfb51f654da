"""Fit an SVM through its dual, in rounds of pair steps on a working set."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import sharing
from convexa.core.control import when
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
from convexa.models.gram import Gram
from convexa.models.kernels import Pairwise, Precomputed
from convexa.models.pairs import Point

HELD = 2**24
"""The most entries of a kernel matrix that is stored."""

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
    """An iterate.

    Attributes:
        kept: The samples that stay in the working set.
        level: The last working set's bias.
        effort: The work since the last Newton step, in entries of K.
        travel: How far the multipliers have moved since the pull was computed afresh.
    """

    point: Point
    kept: jax.Array
    level: jax.Array
    effort: jax.Array
    travel: jax.Array
    residual: jax.Array
    status: jax.Array


def _working_size(n: int) -> int:
    return n if n <= 768 else 512 if n <= 4096 else 1024 if n <= 16384 else 2048


def _pair_steps(
    gram: Gram, sizes: jax.Array, state: _State, target: jax.Array
) -> tuple[_State, jax.Array]:
    """Improve the kept samples and the worst of the rest. Returns the new multipliers apart."""
    point, n = state.point, len(sizes)
    size = _working_size(n)
    if size == n:
        found, steps = pairs.ascend(gram.X, sizes, point, target / 2, 16 * n)
        return state._replace(
            effort=state.effort + 8.0 * n * steps.astype(sizes.dtype)
        ), found.alpha
    above, below, gap = (
        point.rising() - state.level,
        state.level - point.falling(),
        point.violation(),
    )
    score = (
        jnp.maximum(above, below) / gap * (1 + noise(1, sizes)[0] / 64)
    )  # Ties would pick one class.
    score = (
        jnp.where(state.kept, 1e3, score)
        .at[jnp.stack([jnp.argmax(above), jnp.argmax(below)])]
        .set(1e4)
    )
    chosen = lax.top_k(score.astype(jnp.float32), size)[1]
    part = jax.tree.map(lambda array: array[chosen], point)
    outside = jnp.max(score.at[chosen].set(0)) * gap
    target = jnp.maximum(target / 2, jnp.maximum(outside / 2, gap / 1e3))
    found, steps = pairs.ascend(
        gram.block(chosen), sizes[chosen], part, jnp.minimum(target, gap / 4), 16 * size
    )
    newest = found.free & (lax.cumsum(found.free.astype(jnp.int32), reverse=True) <= size * 3 // 4)
    moved = jnp.sum(found.alpha != part.alpha, dtype=sizes.dtype)
    state = state._replace(
        kept=jnp.zeros_like(state.kept).at[chosen].set(newest),
        level=found.bias(),
        effort=state.effort + 8.0 * size * steps.astype(sizes.dtype) + 4.0 * (size**2 + moved * n),
    )
    return state, point.alpha.at[chosen].set(found.alpha)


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


def _judged(sizes: jax.Array, task: Task, state: _State) -> _State:
    alpha, eps = state.point.alpha, epsilon(sizes)
    reach = jnp.sqrt(jnp.max(sizes, where=alpha != 0, initial=0))
    rounding = eps * reach * norm(alpha * jnp.sqrt(sizes))
    residual = state.point.violation() * task.tol / _target(sizes, task, state.point)
    blurred, hard = rounding > noise_cap(alpha), jnp.where(jnp.inf == task.C, alpha, 0)
    # Where Newton's step is cheap it comes last, and takes the error from `tol` down to rounding.
    count = jnp.sum(state.point.free)
    rough = (state.effort > 0) & (count > 1) & (count <= _CHEAP) & (residual > 1e3 * eps)
    status = first_status(
        (~jnp.isfinite(jnp.sum(state.point.pull)), Status.INVALID_INPUT),
        (blurred & (largest(hard) > 100 * largest(alpha - hard)), Status.INFEASIBLE),
        (blurred & (residual <= task.tol), Status.NOT_CONVERGED),
        ((residual <= task.tol) & ~rough, Status.SOLVED),
    )
    return state._replace(residual=residual, status=status)


def _target(sizes: jax.Array, task: Task, point: Point) -> jax.Array:
    """`tol`, or the least change in a pull that rounding allows."""
    steps = jnp.abs(point.alpha) * sizes + jnp.abs(point.pull)
    return jnp.maximum(task.tol, 4 * epsilon(sizes) * jnp.max(steps, where=point.free, initial=1))


def _round(gram: Gram, sizes: jax.Array, task: Task, state: _State) -> _State:
    point, count = state.point, jnp.sum(state.point.free, dtype=sizes.dtype)
    # Newton's step is due once pair steps have cost as much as it would.
    due = (state.effort > count**3 / 2) | (state.residual <= task.tol)
    due &= (count > 1) & (count <= subsets.LARGEST)
    state, alpha = lax.cond(
        due,
        lambda: (state._replace(effort=0 * state.effort), _newton_step(gram, point)),
        lambda: _pair_steps(gram, sizes, state, _target(sizes, task, point)),
    )
    travel = state.travel + jnp.sum(jnp.abs(alpha - point.alpha) * jnp.sqrt(sizes))
    drifted = travel * jnp.sqrt(jnp.max(sizes)) * epsilon(sizes) > task.tol
    drifted &= travel > 16 * jnp.sum(jnp.abs(alpha) * jnp.sqrt(sizes))
    pull = jnp.where(drifted, task.y, point.pull) - gram.times(
        alpha - jnp.where(drifted, 0, point.alpha)
    )
    state = state._replace(
        point=point._replace(alpha=alpha, pull=pull), travel=jnp.where(drifted, 0, travel)
    )
    return _judged(sizes, task, state)


def _is_indefinite(gram: Gram, sizes: jax.Array, alpha: jax.Array) -> jax.Array:
    size = min(len(alpha), _SAMPLED)
    chosen = lax.top_k(jnp.abs(alpha).astype(jnp.float32), size)[1]
    shift = 1e-3 * sizes[chosen] + 1e-6 * jnp.max(sizes) + jnp.finfo(sizes.dtype).tiny
    return ~is_positive_definite(gram.block(chosen) + jnp.diag(shift))


def _solve(suspect: bool, gram: Gram, rest: tuple[jax.Array, Task, Log]) -> tuple[Fit, Log]:
    sizes, task, log = rest
    alpha, zero = task.y * task.start(), jnp.zeros_like(task.tol)
    point = Point(alpha, task.y, *task.limits())
    if task.init is not None:  # A start that is worse than none is dropped.
        pushed = gram.times(alpha)
        good = inner(alpha, task.y - pushed / 2) > 0
        point = point._replace(
            alpha=jnp.where(good, alpha, 0), pull=task.y - jnp.where(good, pushed, 0)
        )
    state = _judged(
        sizes,
        task,
        _State(point, point.alpha > jnp.inf, point.bias(), zero, zero, zero, task.fault),
    )
    state = state._replace(status=jnp.where(task.fault == RUNNING, state.status, task.fault))

    def observe(state: _State) -> Snapshot:
        alpha, pull, *_ = state.point
        value = task.value(inner(alpha, task.y - pull), task.y * (pull - state.point.bias()))
        return Snapshot(value, state.residual, alpha * task.y)

    advance = functools.partial(_round, gram, sizes, task)
    state, log = iterate(advance, state, observe, log, jnp.minimum(task.max_iter, _ROUNDS))
    status = final_status(state.status, log, task.max_iter)
    if suspect:
        check = functools.partial(_is_indefinite, gram, sizes, state.point.alpha)
        status = jnp.where(
            when(task.fault == RUNNING, check, jnp.bool(False)), Status.NOT_CONVEX.value, status
        )
    return Fit(state.point, state.point.bias()[None], state.residual, status), log


def solve(gram: Gram, sizes: jax.Array, task: Task, log: Log) -> tuple[Fit, Log]:
    """Fit, without derivatives. `sizes` is K's diagonal. A batch that shares K computes it once."""
    suspect = isinstance(gram.kernel, Precomputed | Pairwise)
    prepare = Gram.held if len(sizes) ** 2 <= HELD else lambda gram: gram
    return sharing(prepare, functools.partial(_solve, suspect))(gram, (sizes, task, log))
