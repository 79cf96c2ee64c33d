import contextlib
from typing import Any


@contextlib.contextmanager
def expecting_reruns() -> Any:
    yield


def has_vertices(program: Any) -> bool:
    return False
