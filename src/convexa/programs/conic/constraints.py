"""What `socp` and `qcqp` share: the linear data, and lists of constraints grouped by size."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core import inputs
from convexa.core.control import zero_unless
from convexa.core.dense import dot
from convexa.core.slopes import with_slope
from convexa.core.solution import Dual, Solution, starting_point
from convexa.core.status import Status
from convexa.programs.data import Data, name_rows, stack_rows, standard_form
from convexa.programs.front import checked_data


class ConeDual(NamedTuple):
    """A `Dual`, and one array for each entry of `soc` or of `quad`.

    Those of `soc` are (u, v), with ‖v‖ ≤ u, and add −u·d − Fᵀv to the gradient of the Lagrangian.
    Those of `quad` are ≥ 0, and add quad·(P_i x + q_i).
    """

    eq: jax.Array
    ineq: jax.Array
    lb: jax.Array
    ub: jax.Array
    soc: tuple[jax.Array, ...] = ()
    quad: tuple[jax.Array, ...] = ()


class ConeCertificate(NamedTuple):
    """A `Certificate`, with weights for `soc` or `quad` as in `ConeDual`."""

    eq: jax.Array
    ineq: jax.Array
    lb: jax.Array
    ub: jax.Array
    ray: jax.Array
    soc: tuple[jax.Array, ...] = ()
    quad: tuple[jax.Array, ...] = ()


class Entry(NamedTuple):
    """Where an entry of the caller's list went: `shape` is its leading axis, if it has one."""

    group: int
    first: int
    shape: tuple[int, ...]

    def of(self, groups: Any) -> jax.Array:
        """Its part of arrays that are stacked by group."""
        part = groups[self.group][self.first : self.first + int(np.prod(self.shape))]
        return part if self.shape else part[0]


def checked(
    given: dict[str, Any],
    cost: str,
    name: str,
    entries: Any,
    letters: str,
    shapes: Callable[[int, int], tuple[tuple[int, ...], ...]],
) -> tuple[Data, tuple[tuple[Any, ...], ...], tuple[Entry, ...], np.dtype]:
    """The linear data, the constraints stacked by size, where each went, and the result's type.

    `shapes(k, n)` are those of one constraint's parts, where its matrix has k rows.
    """
    form = f"{name} must be a list of tuples ({', '.join(letters)})"
    if not isinstance(entries, list | tuple) or any(
        not isinstance(entry, list | tuple) or len(entry) != len(letters) for entry in entries
    ):
        raise TypeError(form)
    names = [[f"{letter} in {name}[{i}]" for letter in letters] for i in range(len(entries))]
    parts = {
        key: part
        for keys, entry in zip(names, entries, strict=True)
        for key, part in zip(keys, entry, strict=True)
    }
    arrays, result = inputs.promote(given | parts, (cost, "offset", *parts))
    data = checked_data(arrays, cost)
    groups: dict[int, list] = {}
    places = []
    for keys in names:
        matrix = arrays[keys[0]]
        if matrix.ndim not in (2, 3):
            raise ValueError(
                f"{keys[0]} must be a matrix or a stack of them, but has shape {matrix.shape}"
            )
        leading, k = matrix.shape[:-2], matrix.shape[-2]
        members = groups.setdefault(k, [])
        places.append(
            Entry(list(groups).index(k), sum(len(member[0]) for member in members), leading)
        )
        wanted = shapes(k, len(data.q))
        members.append(
            [
                _stacked(key, arrays[key], leading, own)
                for key, own in zip(keys, wanted, strict=True)
            ]
        )
    stacks = tuple(tuple(map(_joined, zip(*members, strict=True))) for members in groups.values())
    rows = (
        sum(len(stack[0]) * (stack[0].shape[1] + 2) for stack in stacks) + len(data.b) + len(data.h)
    )
    n = len(data.q) + len(data.h) * (data.soft is not None)
    inputs.refuse_past_dense_limit("this program", (rows + n * (1 + len(data.signs())), n))
    return data, stacks, tuple(places), result


def _library(*arrays: Any) -> Any:
    """NumPy's arrays stay on the host, where nothing compiles."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def _joined(arrays: tuple[Any, ...]) -> Any:
    return arrays[0] if len(arrays) == 1 else _library(*arrays).concatenate(arrays)


def _stacked(name: str, array: Any, leading: tuple[int, ...], own: tuple[int, ...]) -> Any:
    """With a leading axis. A part that lacks its entry's, or is one number, is shared."""
    if array.shape not in (own, ()):
        inputs.require_shape(name, array, leading + own, "to match its matrix and the variables")
    return _library(array).broadcast_to(array, (leading or (1,)) + own)


def without_infinities(group: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """An infinite constant decides its constraint alone, as ±1 does among zeros."""
    *parts, constant = group
    infinite = jnp.isinf(constant)
    parts = [jax.vmap(zero_unless)(~infinite, part) for part in parts]
    return *parts, jnp.where(infinite, jnp.sign(constant), constant)


def with_soft_variables(data: Data) -> Data:
    """Give each row of G a variable for its violation, fixed at zero if the row is hard."""
    data = data.with_full_bounds()
    if data.soft is None:
        return data
    m, far = len(data.h), jnp.full_like(data.q, jnp.inf)
    hard = (data.soft == jnp.inf) | (data.h == jnp.inf)
    price = jnp.where(data.soft >= 0, jnp.where(hard, 0, data.soft), jnp.nan)
    # A free violation would have no least value, so its row is switched off.
    free = data.soft == 0
    return Data(
        None if data.P is None else jnp.pad(data.P, (0, m)),
        jnp.append(data.q, price),
        jnp.pad(data.A, ((0, 0), (0, m))),
        data.b,
        jnp.hstack([data.G, -jnp.eye(m, dtype=price.dtype)]),
        jnp.where(free, jnp.inf, data.h),
        jnp.pad(-far if data.lb is None else data.lb, (0, m)),
        jnp.append(
            far if data.ub is None else data.ub,
            jnp.where(hard | free, jnp.zeros_like(price), jnp.inf),
        ),
        None,
        data.offset,
    )


def with_rows(data: Data, G: list[jax.Array], h: list[jax.Array]) -> Data:
    """More rows after G's, padded for any soft variables."""
    n = len(data.q)
    G = [jnp.pad(rows, ((0, 0), (0, n - rows.shape[1]))) for rows in G]
    return data._replace(G=jnp.concatenate([data.G, *G]), h=jnp.concatenate([data.h, *h]))


def named(
    found: Solution,
    given: Data,
    whole: Data,
    field: str,
    own: Callable[[jax.Array], Any],
    proof: Any,
) -> Solution:
    """Sort multipliers by the caller's constraints. `own` does so for the rows after G's."""
    n, m = len(given.q), len(given.h)

    def sort(
        y: jax.Array,
    ) -> tuple[tuple[jax.Array, jax.Array, jax.Array, jax.Array], dict[str, Any]]:
        eq, ineq, lb, ub = name_rows(whole, y)
        return (eq, ineq[:m], lb[:n], ub[:n]), {field: own(ineq[m:])}

    linear, curved = sort(found.dual)
    weights, curved_weights = sort(proof)
    history = found.history
    if history is not None and history.x is not None:
        history = history._replace(x=history.x[:, :n])
    certificate = ConeCertificate(*weights, found.certificate.ray[:n], **curved_weights)
    dual, x = ConeDual(*linear, **curved), found.x[:n]
    within = jnp.clip(x, given.lb, given.ub)
    x = with_slope(jnp.where(found.status == Status.SOLVED.value, within, x), x)
    return dataclasses.replace(
        found,
        x=x,
        last=found.last[:n],
        dual=dual,
        certificate=certificate,
        history=history,
    )


def start(
    init: Any, data: Data, field: str, places: tuple[Entry, ...], sizes: list[tuple[int, ...]]
) -> Any:
    """x, and the multipliers if they fit this program. `sizes` are each group's."""
    if init is None:
        return None
    x = starting_point(init, data.q.shape, data.q.dtype, "one entry per variable")
    dual = getattr(init, "dual", None)
    wanted = [data.b.shape, data.h.shape, *(place.shape + sizes[place.group] for place in places)]
    if (
        not isinstance(dual, ConeDual)
        or [part.shape for part in (*dual[:2], *getattr(dual, field))] != wanted
    ):
        return x, None
    return x, jax.tree.map(lambda part: inputs.cast(part, x.dtype), dual)


def warm_start(
    init: Any, given: Data, whole: Data, curved: Callable[[jax.Array, ConeDual], jax.Array]
) -> Any:
    """x and the multipliers of the standard form."""
    if init is None:
        return None
    x, dual = init
    extra = len(whole.q) - len(x)
    full = jnp.append(x, jnp.maximum(dot(given.G, x) - given.h, 0)[:extra])
    if dual is None:
        return full, jnp.zeros_like(standard_form(whole).b)
    lb = jnp.append(dual.lb, whole.q[len(x) :] - dual.ineq[:extra])
    linear = Dual(dual.eq, jnp.append(dual.ineq, curved(x, dual)), lb, jnp.pad(dual.ub, (0, extra)))
    return full, stack_rows(whole, linear)


def regrouped(parts: tuple[jax.Array, ...], places: tuple[Entry, ...]) -> list[jax.Array]:
    """Arrays by entry, flat and in the order of the groups."""
    return [parts[i].ravel() for i in sorted(range(len(places)), key=lambda i: places[i][:2])]
