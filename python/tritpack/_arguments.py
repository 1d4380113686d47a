"""Python's many spellings of an argument, as the one that the native half takes."""

import json
import operator
import os
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tritpack._errors import RefusedError

Source = str | os.PathLike[str]
Rule = bool | str | int | None
Keys = str | Sequence[str]
MetadataValue = str | bool | int | float | Sequence[str]
_Integer = TypeVar("_Integer", np.int8, np.uint32)


def refuse(message: str, hint: str) -> RefusedError:
    return RefusedError("usage", message, hint)


def _rule(rule: Rule, default: str) -> str | None:
    """True is the bare option, and a number is a group's size."""
    if rule is None or isinstance(rule, bool):
        return default if rule else None
    return str(rule)


def keys(names: Keys) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def read_as(
    source: Source, absmean: Rule, absmax: Rule, ignore_setting: Keys, tokenizer: Source | None
) -> dict[str, object]:
    """A source, with the options that say how to read it."""
    rules = {"absmean": _rule(absmean, "tensor"), "absmax": _rule(absmax, "128")}
    if None not in rules.values():
        raise refuse("both `absmean` and `absmax` are given", "pass one of them")
    return {
        "path": os.fspath(source),
        "ignored": keys(ignore_setting),
        "tokenizer": None if tokenizer is None else os.fspath(tokenizer),
        **rules,
    }


def spelled(key: str, value: MetadataValue) -> str:
    """A metadata value as `--set` takes it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float | list | tuple):
        return json.dumps(value)
    message = f"`{key}` is set to a {type(value).__name__}"
    raise refuse(message, "pass a text, a number, a bool or a list of texts")


@overload
def count(name: str, value: int, least: int = 0) -> int: ...
@overload
def count(name: str, value: None, least: int = 0) -> None: ...
def count(name: str, value: int | None, least: int = 0) -> int | None:
    """Refuses by name what the native half would only call an overflow."""
    if value is not None and not least <= operator.index(value) < 2**64:
        raise refuse(f"`{name}` is {value}", f"pass a whole number from {least} to 2**64 - 1")
    return value


def integers(name: str, values: ArrayLike, dtype: type[_Integer]) -> NDArray[_Integer]:
    """`values` in another integer type, if that changes none of them."""
    array: NDArray[Any] = np.asarray(values)
    if array.dtype == dtype or array.size == 0:
        return array.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    if array.dtype.kind in "iuf" and limits.min <= array.min() and array.max() <= limits.max:
        exact = array.astype(dtype)
        if np.array_equal(exact, array):
            return exact
    message = f"`{name}` holds {array.dtype} values that {np.dtype(dtype)} does not have"
    raise refuse(message, f"pass whole numbers from {limits.min} to {limits.max}")
