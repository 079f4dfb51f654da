"""Run a trace on arrays that vary over more mesh axes than they did when it was made.

Inside `shard_map` a trace fixes which axes each array varies over. A solver must widen them all to
one type, so a user's function would no longer accept its own arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from convexa.core.control import vary_over

_BODIES = ("jaxpr", "call_jaxpr", "cond_jaxpr", "body_jaxpr", "branches")


def assemble(source: Jaxpr, inputs: Any, steps: Any, outputs: Any) -> Jaxpr:
    """A trace made of some steps of another, with no constants."""
    return Jaxpr([], inputs, outputs, steps, source.effects, source.debug_info.with_unknown_names())


def replay(jaxpr: Jaxpr, axes: frozenset[str], *args: Any) -> list[Any]:
    """Evaluate with every array varying over `axes`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def read(atoms: Any) -> list[Any]:
        found = [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]
        return vary_over(axes, found)

    for step in jaxpr.eqns:
        results = operands = read(step.invars)
        if step.primitive.name != "pvary":
            bodies = {
                name: _widened(step.params[name], axes) for name in _BODIES if name in step.params
            }
            inputs: list[Any] = [Var(atom.aval) for atom in step.invars]
            alone = step.replace(invars=inputs, params=step.params | bodies)
            results = eval_jaxpr(assemble(jaxpr, inputs, [alone], step.outvars), [], *operands)
        values.update(zip(step.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _widened(body: Any, axes: frozenset[str]) -> Any:
    """The body of a call, a loop or a branch, traced again."""
    if isinstance(body, tuple):
        return tuple(_widened(branch, axes) for branch in body)
    closed = isinstance(body, ClosedJaxpr)
    jaxpr, consts = (body.jaxpr, body.consts) if closed else (body, ())
    examples = vary_over(
        axes, [jnp.zeros(each.aval.shape, each.aval.dtype) for each in jaxpr.invars]
    )
    traced = jax.make_jaxpr(lambda *args: replay(jaxpr, axes, *consts, *args))(*examples)
    return traced if closed else traced.jaxpr
