"""Steering a library's method through the attributes that it reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(target: object, **attributes: Any) -> Iterator[None]:
    usual = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(usual)
