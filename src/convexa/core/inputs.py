"""Turn what users pass into arrays of one floating type, or say what is wrong with it."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse
from jax.typing import DTypeLike

type Array = Any
"""A JAX or NumPy array, a number, a nested list, or a SciPy or JAX sparse matrix."""

DENSE_LIMIT = 10**8
"""The most entries that a matrix built by a dense method may have."""

NO_BUDGET = np.iinfo(np.int32).max


def refuse_past_dense_limit(
    what: str, shape: tuple[int, ...], advice: str = "solve a smaller problem"
) -> None:
    """Raise before allocating a dense matrix that is too large."""
    if math.prod(shape) > DENSE_LIMIT:
        raise ValueError(
            f"{what} needs a dense matrix of shape {shape}, past the limit of"
            f" {DENSE_LIMIT:.0e} entries; {advice}"
        )


def is_sparse(value: Any) -> bool:
    """Whether this is a SciPy or JAX sparse matrix."""
    return scipy.sparse.issparse(value) or isinstance(value, sparse.JAXSparse)


def as_array(name: str, value: Any, *, real: bool = True) -> Any:
    """An array or a Python number, from those, nested lists or a sparse matrix."""
    if hasattr(value, "todense"):  # A sparse matrix or an operator.
        refuse_past_dense_limit(name, value.shape or ())
        value = value.todense()
    if type(value) in (bool, int, float):
        return float(value)
    if not isinstance(value, jax.Array):
        value = _from_host(name, value)
    if real and jnp.iscomplexobj(value):
        raise TypeError(f"{name} must be real, but it is complex")
    return value


def _from_host(name: str, value: Any) -> Any:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them first")
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must hold numbers only, but its dtype is {array.dtype}")
    return array


def promote(
    given: dict[str, Any], required: tuple[str, ...], *, real: bool = True
) -> tuple[dict[str, Any], np.dtype]:
    """Cast the arguments that are not `None` to the type to compute in, and name the result's.

    A list of Python numbers takes the type of the arrays beside it, as one Python number does.
    """
    given = {name: value for name, value in given.items() if value is not None or name in required}
    arrays = {name: as_array(name, value, real=real) for name, value in given.items()}
    typed = [arrays[name] for name, value in given.items() if not is_plain(value)]
    kind = complex if any(map(jnp.iscomplexobj, arrays.values())) else float
    working, result = working_types(kind, typed)
    return {name: cast(array, working) for name, array in arrays.items()}, result


def working_types(kind: type, typed: list[Any]) -> tuple[DTypeLike, np.dtype]:
    """The type to compute in, and the result's. Half precision is too coarse to compute in."""
    with jax.numpy_dtype_promotion("standard"):
        result = jnp.result_type(kind, *typed)
    return np.float32 if result.itemsize < 4 else result, result


def is_list_of_numbers(value: Any) -> bool:
    """Inside a pytree, such a list is one array."""
    return isinstance(value, list) and is_plain(value)


def is_plain(value: Any) -> bool:
    """Whether this is a Python number, or nested lists of them."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return type(value) in (bool, int, float, complex)


def cast(array: Any, dtype: DTypeLike) -> Any:
    """Convert on the host where possible, so that large integers survive and nothing compiles."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype)


def on_device(array: Any) -> jax.Array:
    """`jnp.asarray` would compile, and `device_put` would lose a cotangent's sharding."""
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def require_shape(name: str, array: Any, shape: tuple[int, ...], why: str) -> None:
    """Raise unless the array has exactly this shape."""
    if np.shape(array) != shape:
        hint = "; use jax.vmap for a batch" if np.ndim(array) > len(shape) else ""
        raise ValueError(
            f"{name} must have shape {shape}, {why}, but has shape {np.shape(array)}{hint}"
        )


def require_matrix(name: str, shape: tuple[int, ...]) -> None:
    """Raise unless there are two axes."""
    if len(shape) != 2:
        hint = "; use jax.vmap for a batch" if len(shape) > 2 else ""
        raise ValueError(f"{name} must be a matrix, but has shape {shape}{hint}")


def matrix(name: str, value: Any, *, real: bool = True) -> Any:
    """`as_array` for what must be a matrix."""
    array = as_array(name, value, real=real)
    require_matrix(name, np.shape(array))
    return array


def vector_length(name: str, array: Any) -> int:
    """The length of what must be a vector."""
    if np.ndim(array) != 1:
        hint = "; flatten a column, or use jax.vmap for a batch" if np.ndim(array) else ""
        raise ValueError(f"{name} must be a vector, but has shape {np.shape(array)}{hint}")
    return len(array)


def default_tol(dtype: DTypeLike) -> float:
    """The relative optimality error that counts as solved."""
    return 1e-8 if jnp.finfo(dtype).bits == 64 else 1e-5


def scalar_option(name: str, value: Any, *, may_be_zero: bool) -> Any:
    """A traced option. Its sign is checked here if it is known, else by the solver."""
    value = as_array(name, value)
    require_shape(name, value, (), "a single number")
    if not isinstance(value, jax.Array) and not (value >= 0 if may_be_zero else value > 0):
        wanted = "zero or more" if may_be_zero else "positive"
        raise ValueError(f"{name} must be {wanted}, but is {value}")
    return value


def tolerance(tol: Any, dtype: DTypeLike, *, may_be_zero: bool = False) -> Any:
    """The `tol` option as a scalar of the working type."""
    tol = default_tol(dtype) if tol is None else scalar_option("tol", tol, may_be_zero=may_be_zero)
    return cast(tol, jnp.finfo(dtype).dtype)


def smoothing(smooth: Any, dtype: DTypeLike) -> Any:
    """The `smooth` option, or `None` if it is known to be zero."""
    mu = 0 if smooth is None else scalar_option("smooth", smooth, may_be_zero=True)
    return None if not isinstance(mu, jax.Array) and mu == 0 else cast(mu, dtype)


def budget(max_iter: Any) -> Any:
    """The `max_iter` option as an integer scalar."""
    if max_iter is None:
        return np.int32(NO_BUDGET)
    max_iter = scalar_option("max_iter", max_iter, may_be_zero=True)
    return cast(max_iter if isinstance(max_iter, jax.Array) else min(max_iter, NO_BUDGET), np.int32)


def static_count(name: str, value: Any, least: int = 0) -> int:
    """An option that sets array sizes, so that it cannot be traced."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, as it sets array sizes, but is {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be {least or 'zero'} or more, but is {value}")
    return int(value)


def random_key(key: Any) -> Any:
    """The `key` option."""
    if isinstance(key, numbers.Number):
        raise TypeError(f"key must be a JAX random key: pass jax.random.key({key})")
    return key


def one_of(name: str, value: Any, *choices: str) -> str:
    """An option that is one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
    return value
