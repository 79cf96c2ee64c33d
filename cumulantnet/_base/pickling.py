"""A pickle names each class by its module. Public names last, whereas private modules move."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public(*parts: type, module: str = "cumulantnet") -> Callable[[Class], Class]:
    """The class pickles under the `module` that exports it, and the private classes of its `parts` as its members."""

    def rename(cls: Class) -> Class:
        cls.__module__ = module
        for part in parts:
            member = f"_{part.__name__.lstrip('_')}"
            setattr(cls, member, part)
            part.__module__, part.__qualname__ = module, f"{cls.__name__}.{member}"
        return cls

    return rename
