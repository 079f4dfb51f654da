"""Run a trace on arrays that vary over more mesh axes than they did when it was made.

Inside `shard_map` a trace fixes which axes each array varies over. A solver must widen them all to
one type, so a user's function would no longer accept its own arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from convexa.core.control import mesh_axes, vary_over

_BODIES = ("jaxpr", "call_jaxpr", "cond_jaxpr", "body_jaxpr", "branches")


def assemble(source: Jaxpr, inputs: Any, steps: Any, outputs: Any) -> Jaxpr:
    """A trace made of some steps of another, with no constants."""
    return Jaxpr([], inputs, outputs, steps, source.effects, source.debug_info.with_unknown_names())


def replay(jaxpr: Jaxpr, axes: frozenset[str], *args: Any) -> list[Any]:
    """Evaluate, with results that vary over `axes`. Steps whose types are unchanged stay so."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def read(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for step in jaxpr.eqns:
        operands, params = read(step.invars), step.params
        if step.primitive.name == "pvary":
            values.update(
                zip(step.outvars, vary_over(frozenset(params["axes"]), operands), strict=True)
            )
            continue
        traced_with = [atom.aval.manual_axis_type.varying for atom in step.invars]  # type: ignore[attr-defined]
        if list(map(mesh_axes, operands)) != traced_with:
            operands = vary_over(axes, operands)
            params = params | {
                name: _widened(params[name], axes) for name in _BODIES if name in params
            }
        inputs: list[Any] = [Var(atom.aval) for atom in step.invars]
        alone = assemble(jaxpr, inputs, [step.replace(invars=inputs, params=params)], step.outvars)
        values.update(zip(step.outvars, eval_jaxpr(alone, [], *operands), strict=True))
    return vary_over(axes, read(jaxpr.outvars))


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
