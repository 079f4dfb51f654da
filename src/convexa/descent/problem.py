"""A function of one flat vector to minimise, and what a method must be to do so."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.dense import clamp, largest, quotient
from convexa.core.inputs import NO_BUDGET
from convexa.core.trees import STATIC, pytree
from convexa.descent.regions import Region


class Point(NamedTuple):
    """An x, with the objective and its gradient there."""

    x: jax.Array
    value: jax.Array
    gradient: jax.Array

    def is_finite(self) -> jax.Array:
        """Whether x is inside the objective's domain."""
        return jnp.isfinite(self.value) & jnp.isfinite(largest(self.gradient))


@pytree
class Problem:
    """Minimise f over a region.

    Attributes:
        f: x ↦ (value, aux).
        region: The constraint or penalty.
        unrolled: The steps will be differentiated, so whatever a search chooses must be piecewise
            constant or carry its own derivative.
    """

    f: Partial
    region: Region
    unrolled: bool = dataclasses.field(default=False, metadata=STATIC)

    def value(self, x: jax.Array) -> jax.Array:
        """f(x)."""
        return self.f(x)[0]

    def gradient(self, x: jax.Array) -> jax.Array:
        """∇f(x)."""
        return jax.grad(self.value)(x)

    def at(self, x: jax.Array) -> Point:
        """Both."""
        return Point(x, *jax.value_and_grad(self.value)(x))

    def curvature(self, x: jax.Array) -> Partial:
        """v ↦ ∇²f(x)·v."""
        return jax.linearize(self.gradient, x)[1]


class State(NamedTuple):
    """A method between two steps.

    Attributes:
        x: The iterate.
        at: Where the gradient was last taken, which for most methods is x.
        size: The largest entry of the unbalanced gradient.
        moved: The largest entry of the last step.
        step: The length of step to try next. At zero, searches return at once.
        slack: The rounding error that searches have seen in the objective.
        stuck: No step could be found.
        saddle: The method has seen that x is no minimum.
        memory: Whatever else the method keeps.
    """

    x: jax.Array
    at: Point
    size: jax.Array
    moved: jax.Array
    step: jax.Array
    slack: jax.Array
    stuck: jax.Array
    saddle: jax.Array
    memory: Any

    @classmethod
    def first(cls, at: Point, step: jax.Array, memory: Any = None) -> Self:
        """The state at the start."""
        zero, no = jnp.zeros_like(at.value), jnp.bool(False)
        return cls(at.x, at, largest(at.gradient), zero, step, zero, no, no, memory)

    def moved_to(self, at: Point, unbalanced: jax.Array, **changes: Any) -> Self:
        """The state after a step that began where the gradient was last taken."""
        moved, size = largest(at.x - self.at.x), largest(unbalanced)
        return self._replace(x=at.x, at=at, size=size, moved=moved)._replace(**changes)


class Method:
    """A way to descend. Subclasses are pytrees, whose leaves are their numeric options."""

    patience: ClassVar[int] = 20
    """The steps that may pass with no sign of progress before x is examined."""

    stamina: ClassVar[int] = 10_000
    """With no budget, the steps that may pass without the gradient halving."""

    def start(self, problem: Problem, at: Point) -> State:
        """The first state."""
        raise NotImplementedError

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        """The state after one more step. `count` steps came before."""
        raise NotImplementedError

    def remaining(self, old: State, new: State, span: jax.Array) -> jax.Array:
        """A free guess at the distance to the solution, if the gradient halves in `span` steps.

        It only decides when x is examined.
        """
        return largest(new.x - old.x) * span * clamp(quotient(new.size, old.size), 0.25, 1.0)

    def successor(self) -> Method | None:
        """A costlier method that takes over if this one fails or is out of `turns`."""
        return None

    def turns(self, n: int) -> int:
        """The steps that this method gets before its successor, with n variables."""
        return NO_BUDGET

    def marches_in_step(self, n: int) -> bool:
        """Whether a CPU runs a batch of problems of this size faster together than one by one."""
        return False

    def tolerated_growth(self) -> float:
        """How far the gradient may grow before a rise in f counts as divergence."""
        return jnp.inf

    def is_valid(self) -> jax.Array:
        """Whether the traced options make sense."""
        return jnp.bool(True)
