"""torch.fx graphs of custom modules. A graph is cached until a setting that it may have baked in changes."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, fx, jit, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.layers import keeps_forward, reader_of

ROOT = "0"  # the traced module's path in every graph

_PLAIN = (bool, int, float, str, np.generic)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


class Trace(NamedTuple):
    graph: fx.Graph
    constants: dict[str, Any]  # tensors that forward makes; parameters and layers are looked up at each use
    last_use: dict[fx.Node, int]
    settings: list[Any]


_TRACES: weakref.WeakKeyDictionary[nn.Module, Trace] = weakref.WeakKeyDictionary()


def is_opaque(module: nn.Module) -> bool:
    """Whether a module is one layer, known or not, rather than code to look into."""
    if reader_of(module) is not None:
        return True
    if isinstance(module, jit.ScriptModule):
        return True
    from_torch = (type(module).forward.__module__ or "").startswith(("torch.nn.", "torch.ao."))
    return from_torch and "forward" not in vars(module) and not keeps_forward(module, nn.Sequential)


class _Proxy(fx.Proxy):
    """fx would record `x += y` as `x + y`, and so miss what it does to other names of x."""

    def _record(self, operation: Callable[[Any, Any], Any], other: Any) -> fx.Proxy:
        proxy: fx.Proxy = self.tracer.create_proxy("call_function", operation, (self, other), {})
        return proxy

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self._record(operator.iadd, other)

    def __isub__(self, other: Any) -> fx.Proxy:
        return self._record(operator.isub, other)

    def __imul__(self, other: Any) -> fx.Proxy:
        return self._record(operator.imul, other)

    def __itruediv__(self, other: Any) -> fx.Proxy:
        return self._record(operator.itruediv, other)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_opaque(m)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return super().call_module(m, m.forward, args, kwargs)  # hooks never see a proxy

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def trace(module: nn.Module, name: str) -> Trace:
    settings = _settings(module)
    known = _TRACES.get(module)
    if known is not None and known.settings == settings:
        return known
    holder = nn.Sequential(module)  # fx stores its constants on the root, which must not be the user's
    attributes = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        graph = _Tracer().trace(holder)
    except Exception as error:
        raise CumulantNetError(f"cannot propagate through {name}: torch.fx cannot trace it: {error}") from error
    finally:
        for current, saved in attributes:  # forward may have stored a proxy
            current.clear()
            current.update(saved)
    constants = {key: value for key, value in vars(holder).items() if key not in _BOOKKEEPING}
    last_use = {source: index for index, node in enumerate(graph.nodes) for source in node.all_input_nodes}
    _TRACES[module] = result = Trace(graph, constants, last_use, settings)
    return result


def _settings(module: nn.Module) -> list[Any]:
    """The tree of modules with the plain attributes that forward can read, as a comparable value."""
    plain = {key: _summary(value) for key, value in vars(module).items() if key not in _BOOKKEEPING}
    tensors = [key for key, tensor in (module._parameters | module._buffers).items() if tensor is not None]
    children = [(key, _settings(child)) for key, child in module._modules.items() if child is not None]
    return [type(module), plain, tensors, children]


def _summary(value: Any, depth: int = 3) -> Any:
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if depth and isinstance(value, list | tuple):
        return [_summary(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {key: _summary(item, depth - 1) for key, item in value.items()}
    if depth and not callable(value) and hasattr(value, "__dict__"):  # a configuration object
        return _summary(vars(value), depth)
    return type(value), id(value)  # a reference could keep the module alive
