"""Runs a model so that nothing of it changes and no random number is drawn, and says where in it something happens."""

import contextlib
import functools
import linecache
import operator
import os
import sys
import threading
import traceback
import types
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.layers import arguments_advice, layer_name, require_features
from cumulantnet.runtime.frontend.tracing.tape import Place, substituted, tensors_in

# The number that stands in for each draw.
DRAWS = {"bernoulli": 1.0, "native_dropout": 1.0, "exponential": 0.7}
DRAWS |= dict.fromkeys(("normal", "randn", "randn_like", "rand", "rand_like", "uniform"), 0.7)
TRAINING_MODE = "its training mode would change the answer: call model.eval() first"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LOCKS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_LOCK_OF_LOCKS = threading.Lock()


def memory_of(tensor: Tensor) -> int:
    """Equal for a tensor and its views."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


@functools.cache
def kind_of(operation: Any) -> str:
    name: str = operation.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def named_arguments(operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((item.name for item in operation._schema.arguments), arguments, strict=False)) | options


def written_by(operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
    if not operation._schema.is_mutable or torch.Tag.inplace_view in operation.tags:
        return []
    given = named_arguments(operation, arguments, options)
    writes = (item.name for item in operation._schema.arguments if item.alias_info and item.alias_info.is_write)
    return tensors_in([given.get(name) for name in writes])


@functools.cache
def is_composite(operation: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operation.name()
    return torch._C._dispatch_has_kernel(name) and has_kernel(name, _COMPOSITE) and not has_kernel(name, "CPU")


def decomposed(operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return operation._op_dk(_COMPOSITE, *arguments, **options)


def gives_operand(operation: Any) -> bool:
    """Whether an operation that writes has no result but what it has written."""
    return all(result.alias_info for result in operation._schema.returns)


class Sandbox(TorchDispatchMode):
    """Writes to tensors from outside go to copies of them, and each draw is a fixed number."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model, self.places = model, Places(model)
        self._own: dict[int, Tensor] = {}  # by memory, what the run has made; holding it keeps addresses distinct
        self._copies: dict[int, torch.UntypedStorage] = {}
        self._leaves: list[Tensor] = []
        if "torch._dynamo" in sys.modules:  # in a compiled model, it would try to compile this class too
            uncompiled = torch.compiler.disable(type(self).__torch_dispatch__)
            vars(self)["__torch_dispatch__"] = types.MethodType(uncompiled, self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would load its compiler, for a second or more

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if is_composite(func):  # in inference mode torch has not decomposed it, and it may hide a draw
            with self:
                return decomposed(func, args, kwargs or {})
        return self.execute(func, args, kwargs or {})

    def run(self, samples: Tensor) -> Any:
        """The model's output for a batch, which it may overwrite."""
        self._own[memory_of(samples)] = samples
        try:
            with restored(self.model), torch._C._DisableAutocast(), _DataAssignments(), self:
                return self.model(samples)
        except CumulantNetError:
            raise
        except Exception as error:
            raise self.places.failure(error, tuple(samples.shape[1:]), len(samples)) from error
        finally:
            for tensor in self._leaves:
                if tensor.grad_fn is not None and tensor._base is None:
                    tensor.detach_()

    def execute(self, operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kind, written = kind_of(operation), written_by(operation, arguments, options)
        self._require_harmless(kind, operation, arguments, options)
        for tensor in written:
            if memory_of(tensor) not in self._own and memory_of(tensor) not in self._copies:
                self._copies[memory_of(tensor)] = tensor.untyped_storage().clone()
                self._leaves += [tensor] * tensor.is_leaf
        originals = {memory_of(tensor) for tensor in tensors_in((arguments, options))}
        if self._copies and not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            arguments, options = substituted((arguments, options), Tensor, self._redirected)
        result = fixed_draw(operation, arguments, options) if kind in DRAWS else operation(*arguments, **options)
        if written and isinstance(result, Tensor) and gives_operand(operation):
            return written[0]
        for tensor in tensors_in(result):
            if kind == "lift_fresh" or memory_of(tensor) not in originals:
                self._own[memory_of(tensor)] = tensor
        return result

    def _holds(self, generator: Any) -> bool:
        held = (item for module in self.model.modules() for item in vars(module).values())
        return any(isinstance(item, torch.Generator) and item._cdata == generator._cdata for item in held)  # type: ignore[attr-defined]

    def _redirected(self, tensor: Tensor) -> Tensor:
        if memory_of(tensor) not in self._copies:
            return tensor
        storage = self._copies[memory_of(tensor)]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _require_harmless(self, kind: str, operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if kind.endswith("batch_norm"):  # it changes its running statistics without saying so
            given = named_arguments(operation, arguments, options)
            if given.get("training") and given["running_mean"] is not None:
                raise self.places.here(kind).refusal(TRAINING_MODE)
        elif options.get("generator") is not None and not self._holds(options["generator"]):
            raise self.places.here(kind).refusal(
                "it draws from a generator that the model does not hold, so the draw may be the same at each call. "
                "Keep a fixed draw in a buffer, and a generator of noise as an attribute"
            )
        elif kind not in DRAWS and torch.Tag.nondeterministic_seeded in operation.tags:
            given = named_arguments(operation, arguments, options)
            switches = {item.name for item in operation._schema.arguments} & {"dropout_p", "training", "train"}
            if not switches or any(given.get(name) for name in switches):
                reason = TRAINING_MODE if switches else f"there is no rule for random numbers from {kind}"
                raise self.places.here(kind).refusal(reason)


class _DataAssignments(TorchFunctionMode):
    """`weight.data = ...` passes the dispatcher by, so it is turned into a write."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is vars(torch._C.TensorBase)["data"] and func.__name__ == "__set__":
            args[0].data.copy_(args[1].detach())
            return None
        return func(*args, **(kwargs or {}))


def fixed_draw(operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    kind = kind_of(operation)
    number, given = DRAWS[kind], named_arguments(operation, arguments, options)
    if written := written_by(operation, arguments, options):
        return written[0].fill_(number)
    if kind == "native_dropout":
        kept = 1 - given["p"] if given["train"] is not False else 1
        return given["input"] * (1 / kept if kept else 0), torch.ones_like(given["input"], dtype=torch.bool)
    settings = {key: given[key] for key in ("dtype", "device") if key in given}
    if "size" in given:
        return torch.full(given["size"], number, **settings)
    if kind == "normal":
        return given["mean"] + number * given.get("std", 1.0)
    return torch.full_like(given["self"], number, **settings)


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Undo what forward stores on the modules. One thread at a time runs a model, or they would undo each other."""
    with _LOCK_OF_LOCKS:
        lock = _LOCKS.setdefault(id(model), threading.RLock())
    with lock:
        homes: list[Any] = [vars(module) for module in model.modules()]
        homes += [item for home in homes for item in home.values() if isinstance(item, (list, dict))]
        empty = [home for home in homes if not home]  # most are torch's tables of hooks
        saved: list[tuple[Any, Any]] = [
            (home, list(home) if isinstance(home, list) else dict(home)) for home in homes if home
        ]
        try:
            yield
        finally:
            for home in filter(None, empty):
                home.clear()
            for home, before in saved:
                if isinstance(home, list):
                    home[:] = before
                elif len(home) != len(before) or not all(map(operator.is_, home.values(), before.values())):
                    for key in home.keys() - before.keys():
                        del home[key]
                    for key, item in before.items():
                        if key not in home or home[key] is not item:
                            home[key] = item


_CALL = nn.Module._call_impl.__code__
_LIBRARIES = ("torch.", "cumulantnet.")


class Places:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._uses: Counter[str] = Counter()

    def here(self, function: str) -> Place:
        """The place of a running call of a torch function."""
        module, line = self._innermost(traceback.walk_stack(sys._getframe()))
        name = self._name(module)
        if not module._modules and not isinstance(module, nn.RNNBase) and not line[1]:
            return Place(name, line[0])
        earlier = self._uses[function + name]
        self._uses[function + name] += 1
        return Place(f"{function}{f'_{earlier}' if earlier else ''} in {name}", line[0])

    def failure(self, error: Exception, shape: tuple[int, ...], count: int) -> CumulantNetError:
        """The refusal of a model that raised an error on `count` samples."""
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        module, (line, _) = self._innermost(frames)
        calls = (frame.f_locals["args"] for frame, _ in frames if frame.f_code is _CALL)
        given = next((item for item in next(calls, ()) if isinstance(item, torch.Tensor)), None)
        if type(module) is nn.Linear and given is not None:
            require_features(module.weight, tuple(given.shape[1:]), self._name(module))
        own = shape if given is None else tuple(given.shape[1:])
        advice = ". If the model takes samples with more axes, state the shape of one as input_shape="
        return Place(self._name(module), line).refusal(
            f"it fails on a batch of {count} with samples of shape {own}: {str(error).rstrip('.')}"
            f"{arguments_advice(self._model) or (advice if len(shape) == 1 else '')}"
        )

    def _name(self, module: nn.Module) -> str:
        return layer_name(self._paths[id(module)], module)

    def _innermost(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[nn.Module, tuple[str, bool]]:
        """The model's innermost running module; the user's innermost line, and whether it lies inside that module."""
        module, line, is_inside = None, "", False
        for frame, number in frames:
            if frame.f_globals.get("__name__") == f"{__package__}.sandbox" and frame.f_code.co_name == "run":
                break
            if frame.f_code is _CALL:
                if module is None and id(frame.f_locals["self"]) in self._paths:
                    module = frame.f_locals["self"]
            elif not line and not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
                path = frame.f_code.co_filename
                line = f"\n  {os.path.basename(path)}, line {number}: {linecache.getline(path, number).strip()}"
                is_inside = module is None
            if line and module is not None:
                break
        return self._model if module is None else module, (line.removesuffix(": "), is_inside)


@contextlib.contextmanager
def untransformed(model: nn.Module) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
    """Suspend the transforms, and give the model plain tensors. Yields by id each of them, and what it stands for."""
    stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
    if not torch._C._are_functorch_transforms_active():
        yield stand_ins
        return
    with restored(model), temporarily_clear_interpreter_stack():
        for home in (home for module in model.modules() for home in (module._parameters, module._buffers)):
            for name, tensor in home.items():
                if tensor is not None and _functorch.is_functorch_wrapped_tensor(tensor):
                    home[name] = plain = _plain(tensor)  # type: ignore[assignment]
                    stand_ins[id(plain)] = plain, tensor
        yield stand_ins


def _plain(tensor: Tensor) -> Tensor:
    """Of a batch of tensors, the first."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.detach().requires_grad_(tensor.is_floating_point())
    inner = _plain(_functorch.get_unwrapped(tensor))
    return inner.select(_functorch.maybe_get_bdim(tensor), 0) if _functorch.is_batchedtensor(tensor) else inner
