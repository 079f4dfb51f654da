"""A program's cones side by side. The curved ones own the standard form's last dense rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import largest
from convexa.core.trees import STATIC, pytree
from convexa.programs.cones.base import Curved
from convexa.programs.cones.orthant import Orthant
from convexa.programs.problem import Problem, Rows


@pytree
class Cones:
    """Groups of equal cones, `counts` of each, from row `start` on. Their leaves are stacked."""

    groups: tuple[Curved, ...]
    counts: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    start: int = dataclasses.field(metadata=STATIC)

    @property
    def end(self) -> int:
        """The row after their last."""
        return self.start + sum(cone.rows * count for cone, count in self._pairs())

    @property
    def degree(self) -> int:
        """The sum of their degrees."""
        return sum(cone.degree * count for cone, count in self._pairs())

    def _pairs(self) -> Any:
        return zip(self.groups, self.counts, strict=True)

    def each(
        self, function: Callable[..., Any], owners: tuple[Any, ...], *arrays: jax.Array
    ) -> tuple:
        """`function(owner, *its rows of each array)` for every cone, stacked by group."""
        results, first = [], self.start
        for owner, (cone, count) in zip(owners, self._pairs(), strict=True):
            last = first + cone.rows * count
            blocks = (
                array[first:last].reshape(count, cone.rows, *array.shape[1:]) for array in arrays
            )
            results.append(jax.vmap(function, axis_size=count)(owner, *blocks))
            first = last
        return tuple(results)

    def join(self, linear: jax.Array, blocks: Any) -> jax.Array:
        """`linear`, with these results of `each` on the cones' rows."""
        middle = (block.reshape(-1, *linear.shape[1:]) for block in blocks)
        return jnp.concatenate([linear[: self.start], *middle, linear[self.end :]])

    def map(
        self, linear: jax.Array, function: Callable[..., jax.Array], owners: Any, *arrays: jax.Array
    ) -> jax.Array:
        """`join` after `each`."""
        return self.join(linear, self.each(function, owners, *arrays))

    def enter_rows(self, C: Rows, scales: jax.Array, owners: Any) -> Rows:
        """C in its cones' frames or bases, with the linear rows times `scales`."""
        scaled = C.scaled(scales, jnp.ones(C.dense.shape[1], scales.dtype))
        dense = self.map(
            scaled.dense, lambda own, rows: jax.vmap(own.enter, 1, 1)(rows), owners, C.dense
        )
        return scaled._replace(dense=dense)

    def map_rows(
        self, problem: Problem, function: Callable[..., jax.Array], *more: jax.Array
    ) -> Problem:
        """The problem with `function(cone, ·, *more)` applied to b and to each column of C."""

        def by_column(cone: Curved, rows: jax.Array, *more: jax.Array) -> jax.Array:
            return jax.vmap(lambda v: function(cone, v, *more), 1, 1)(rows)

        dense = self.map(problem.C.dense, by_column, self.groups, problem.C.dense, *more)
        b = self.map(problem.b, function, self.groups, problem.b, *more)
        return problem._replace(C=problem.C._replace(dense=dense), b=b)

    def on_curved(self, curved: Any, linear: jax.Array) -> jax.Array:
        """`curved` on the cones' rows, and `linear` on the rest."""
        index = jnp.arange(len(linear), dtype=jnp.int32)
        return jnp.where((self.start <= index) & (index < self.end), curved, linear)

    def pooled(self, sizes: jax.Array) -> jax.Array:
        """Each row's size, or the largest in its cone."""
        return self.map(sizes, lambda _, v: jnp.full_like(v, largest(v)), self.groups, sizes)

    def orthant(self, problem: Problem) -> Orthant:
        """The linear rows."""
        index = jnp.arange(len(problem.b), dtype=jnp.int32)
        linear = (index < self.start) | (index >= self.end)
        return Orthant(linear & problem.live & ~problem.equality, problem.equality)

    def centre(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        """(s, z) on the central path at mu = 1, with s about as large as b."""
        b, (s, z) = problem.b, self.orthant(problem).start(problem.b)
        unit = self.each(lambda cone, v: cone.centre(v), self.groups, b)
        size = jnp.maximum(self.pooled(jnp.abs(b)), 1)
        return self.join(s / size, unit) * size, self.join(z * size, unit) / size


class Scaled(NamedTuple):
    """The product of the cones in the frame of one iterate, as a `Cone` for the embedding."""

    cones: Cones
    orthant: Orthant
    scales: jax.Array
    frames: tuple
    point: jax.Array
    give: jax.Array  # The softness: zero for an equality, else one.

    @classmethod
    def at(cls, cones: Cones, problem: Problem, s: jax.Array, z: jax.Array) -> Scaled:
        """The frame of (s, z). Equalities keep their coordinates, and idle rows vanish."""
        orthant = cones.orthant(problem)
        frames = cones.each(lambda cone, s, z: cone.frame(s, z), cones.groups, s, z)
        scales = jnp.where(orthant.signed, jnp.sqrt(z / s), orthant.pinned.astype(s.dtype))
        point = cones.map(scales * s, lambda frame: frame.point, frames)
        return cls(
            cones, orthant, scales, frames, point, jnp.where(orthant.pinned, 0, jnp.ones_like(s))
        )

    def enter(self, s: jax.Array) -> jax.Array:
        """A vector of slacks in this frame."""
        return self.cones.map(self.scales * s, lambda frame, s: frame.enter(s), self.frames, s)

    def leave(self, z: jax.Array) -> jax.Array:
        """A vector of multipliers in the problem's coordinates."""
        return self.cones.map(self.scales * z, lambda frame, z: frame.leave(z), self.frames, z)

    def degree(self) -> jax.Array:
        return self.orthant.degree() + self.cones.degree

    def softness(self, s: jax.Array, z: jax.Array) -> jax.Array:
        return self.give

    def shift(
        self, s: jax.Array, z: jax.Array, ds: jax.Array, dz: jax.Array, mu: jax.Array
    ) -> jax.Array:
        linear = self.orthant.shift(s, z, ds, dz, mu)
        return self.cones.map(
            linear, lambda frame, *step: frame.shift(*step, mu), self.frames, ds, dz
        )

    def slack_step(self, s: jax.Array, z: jax.Array, shift: jax.Array, dz: jax.Array) -> jax.Array:
        return -shift - self.give * dz

    def longest_step(self, s: jax.Array, z: jax.Array, ds: jax.Array, dz: jax.Array) -> jax.Array:
        """A short step keeps further from a curved boundary, or the next would be shorter still."""
        longest = self.orthant.longest_step(s, z, ds, dz)
        for rates in self.cones.each(lambda frame, *step: frame.rate(*step), self.frames, ds, dz):
            longest = jnp.minimum(longest, 1 / jnp.abs(jnp.max(rates, initial=0)))
        return longest * (0.9 + 0.1 * jnp.minimum(longest, 1))
