"""Split a user's function into a program, which `jit` can cache, and the arrays that it reads.

Were the function itself static, a cached solver would keep its old arrays after they changed, and
would have no derivative in them. So it is traced at each call, and programs compare by content.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.tree_util import Partial

from convexa.core.control import mesh_axes, vary_over
from convexa.core.devices import as_traced
from convexa.core.replay import assemble, replay

_FEW_ENTRIES = 16
"""Past this, asking for the full precision that a CPU has anyway slows its products."""

_RULE, _ORDERS = "jvp_jaxpr_fun", 4
"""Custom rules count as equal if they come from one place and agree up to this derivative."""


def hoist(function: Callable[..., Any], *examples: Any) -> Partial:
    """`function` as a pytree whose leaves are the arrays that it closes over."""

    def exact(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args)

    def anywhere(*args: Any) -> Any:
        if sum(leaf.size for leaf in jax.tree.leaves(args)) <= _FEW_ENTRIES:
            return exact(*args)
        return lax.platform_dependent(*args, cpu=lambda *args: function(*args), default=exact)

    closed, result = jax.make_jaxpr(anywhere, return_shape=True)(*examples)
    return Partial(_Program(closed, jax.tree.structure(result)), tuple(closed.consts))


def vector_like(array: Any) -> Any:
    """An example of one column of this array. Inside `shard_map` it must vary as the array does."""
    if axes := mesh_axes(array):
        return vary_over(axes, jnp.zeros(len(array), array.dtype))
    return jax.ShapeDtypeStruct(array.shape[:1], array.dtype)


def is_hoisted(function: Partial) -> bool:
    """Whether this is a user's function, from `hoist`."""
    return isinstance(function.func, _Program)


class _Program:
    """A trace without its arrays, equal to any other trace of the same computation."""

    def __init__(self, closed: ClosedJaxpr, results: Any) -> None:
        jaxpr = closed.jaxpr
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        # Rebuilt, so that JAX's caches keep neither the arrays nor the tracers of the first call.
        self._jaxpr = assemble(jaxpr, inputs, jaxpr.eqns, jaxpr.outvars)
        self._results = results
        self._key = (_describe(self._jaxpr, _ORDERS), results)
        self._hash = hash(self._key)

    def __call__(self, arrays: tuple[jax.Array, ...], *args: Any) -> Any:
        given = [*arrays, *jax.tree.leaves(args)]
        types = [each.aval for each in self._jaxpr.invars]
        return jax.tree.unflatten(self._results, as_traced(types, self._evaluate, *given))

    def _evaluate(self, *given: jax.Array) -> list[jax.Array]:
        axes = mesh_axes(given)
        return replay(self._jaxpr, axes, *given) if axes else eval_jaxpr(self._jaxpr, [], *given)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self._key == other._key


def _describe(part: Any, orders: int) -> Hashable:
    """What tells one part of a trace from another, down to this many orders of custom rules."""
    if isinstance(part, Jaxpr | ClosedJaxpr):
        # The arrays inside an inner `jit` are part of the program, and JAX caches that object.
        if getattr(part, "consts", ()):
            return part
        return _describe_steps(getattr(part, "jaxpr", part), orders)
    if isinstance(part, tuple | list):
        return tuple(_describe(each, orders) for each in part)
    return part if isinstance(part, Hashable) else object()


def _describe_steps(jaxpr: Any, orders: int) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = (variable for step in jaxpr.eqns for variable in step.outvars)
    numbers = {variable: number for number, variable in enumerate([*inputs, *made])}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers[atom]

    def options(step: Any) -> Hashable:
        params = dict(step.params)
        if _RULE in params and orders >= 0:
            params[_RULE] = _describe_rule(step, orders)
        return _describe(sorted(params.items()), -1 if step.primitive.name == "jit" else orders)

    steps = tuple(
        (step.primitive, tuple(map(name, step.invars)), options(step)) for step in jaxpr.eqns
    )
    return tuple(map(name, inputs)), steps, tuple(map(name, jaxpr.outvars))


def _describe_rule(step: Any, orders: int) -> Hashable:
    """A `custom_jvp`'s rule, such as relu's, is a new object at each trace, so it is traced too.

    One that reads arrays, or cannot be traced, equals only itself. So does one under a `jit`, which
    JAX caches, and a `custom_vjp`'s.
    """
    rule = step.params[_RULE]
    if orders == 0:
        return rule.debug_info.func_src_info
    try:
        traced, arrays, _ = rule.call_wrapped(
            *[False] * (len(step.invars) - step.params["num_consts"])
        )
    except Exception:  # It may never be needed, so its error can wait until it is.
        return rule
    return rule if arrays or step.params["symbolic_zeros"] else _describe_steps(traced, orders - 1)
