"""Run a model on one sample, and write down each ATen operation."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.aten import DECOMPOSITIONS
from cumulantnet.runtime.frontend.layers import SeveralOutputsError, has_global_hooks, has_hooks, layer_name
from cumulantnet.runtime.frontend.maps import widest_float
from cumulantnet.runtime.frontend.tracing.sandbox import (
    DRAWS,
    TRAINING_MODE,
    Sandbox,
    decomposed,
    fixed_draw,
    gives_operand,
    is_composite,
    kind_of,
    memory_of,
    written_by,
)
from cumulantnet.runtime.frontend.tracing.tape import (
    INPUT,
    Contents,
    Known,
    Tape,
    TapeStep,
    Traced,
    items_in,
    substituted,
    tensors_in,
)
from cumulantnet.runtime.networks.activations import listener
from cumulantnet.runtime.networks.models import private_generator

Run = Callable[[], tuple[Any, list[Tensor]]]  # gives an operation's result, and the tensors that it overwrote

# These read only the shape of a tensor.
_BLANKS = frozenset(
    {"lift_fresh", "new_empty_strided", *(f"new_{word}" for word in ("empty", "zeros", "ones", "full"))}
    | {f"{word}_like" for word in ("empty", "zeros", "ones", "full")}
)
_MASK_CHECK = "_nested_tensor_from_mask_left_aligned"  # of nn.TransformerEncoder; it reads only the mask
_ASSERTION = "_is_all_true"  # by which torch.distributions checks its arguments
_UNMARKED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
# The vertices inside these are named after their own operations.
_WHOLE_LAYERS = frozenset({"multi_head_attention_forward", "scaled_dot_product_attention", "gru", "lstm"})
_EXPORTS = frozenset({"numpy", "tolist", "__array__", "__dlpack__"})  # they pass the dispatcher by
_NO_STATISTICS = "it has no running statistics, so its result depends on the batch"
_CONTROL_FLOW = (
    "it hands values that depend on the input to Python, as control flow on them does. One graph must serve all inputs"
)


def trace(model: nn.Module, shape: tuple[int, ...], fixes_draws: bool = False) -> Tape:
    """The tape of a batch of one, so that the batch axis may go anywhere. With `fixes_draws`, draws are constants."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise CumulantNetError("the model has lazy layers without weights: run it once first")
    own = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    like = torch.empty(0, dtype=torch.float64) if own is None else own.new_empty(0)
    dtypes = [torch.float64, torch.float32] if own is None else [like.dtype]
    failures = []
    # A model that squeezes its batch axis away needs two samples, and is given the same one twice.
    for copies, dtype in itertools.product((1, 2), dtypes):
        with torch.inference_mode(False), torch.set_grad_enabled(not any(map(Tensor.is_inference, tensors))):
            sample = torch.randn(1, *shape, generator=private_generator(0), device="cpu").to(like.device, dtype)
            tracer = _Tracer(model, Tape(shape, like, torch.cat([sample] * copies)), fixes_draws)
            try:
                return tracer.trace()
            except CumulantNetError as error:
                if error.__cause__ is None:
                    raise
                failures.append(error)
    raise failures[-1]


def trace_batch(model: nn.Module, tape: Tape, samples: Tensor) -> Tape:
    """The steps on different samples, only to be set beside those of `tape`."""
    with torch.inference_mode(False), torch.no_grad():
        return _Tracer(model, Tape(tape.shape, tape.like, samples), fixes_draws=True).trace()


class _Tracer(Sandbox):
    def __init__(self, model: nn.Module, tape: Tape, fixes_draws: bool) -> None:
        super().__init__(model)
        self.tape, self.function, self.is_paused = tape, "", False
        self._fixes_draws = fixes_draws
        self._registers = itertools.count(INPUT + 1)
        self._traced: dict[int, Contents] = {}  # by memory
        self._known: dict[int, tuple[int, Tensor]] = {}  # by id, with the tensor so that the id stays its own
        self._sharers: dict[int, list[tuple[int, Tensor]]] = {}  # by memory, the Known tensors in it
        self._detached: set[int] | None = None  # inside a decomposition, the memory of its detached operands
        self._written: set[int] = set()  # the memory of Known tensors that some step has changed
        self._varying: set[int] = set()  # the memory of what was computed from trainable tensors, even if detached
        self._refusal: CumulantNetError | None = None

    def trace(self) -> Tape:
        probe = self.tape.probe.clone().requires_grad_().clone()  # what lacks a gradient later was detached
        self._traced[memory_of(probe)] = Contents(INPUT, probe)
        before, listener.run = listener.run, self._activate
        try:
            with _Functions(self):
                output = self.run(probe)
        finally:
            listener.run = before
        if self._refusal:  # the model has caught it
            raise self._refusal
        if not isinstance(output, Tensor) or not self.is_traced(output):
            raise (SeveralOutputsError if isinstance(output, tuple | list | dict) else CumulantNetError)(
                f"cannot propagate through {layer_name('', self.model)}: "
                f"it must return one tensor that depends on its input"
            )
        self.tape.has_own_gradients |= has_global_hooks() or any(map(has_hooks, self.model.modules()))
        self.tape.output = self._traced[memory_of(output)].read(output, self._is_detached(output))
        return self.tape

    def is_traced(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._traced

    def export(self, operands: list[Tensor]) -> None:
        """The values of these tensors are about to leave torch."""
        if any(map(self.is_traced, operands)):
            self._refusal = self.places.here(self.function).refusal(_CONTROL_FLOW)
            raise self._refusal
        self.tape.reads_constants |= any(map(self._varies, operands))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        options, kind = kwargs or {}, kind_of(func)
        self.tape.has_own_gradients |= _in_autograd_function()
        if self.is_paused:
            return self.execute(func, args, options)
        operands = tensors_in((args, options))
        is_traced = any(map(self.is_traced, operands))
        if is_composite(func):  # torch has decomposed these, except in inference mode and inside a decomposition
            return self._traced_instead(lambda: decomposed(func, args, options), operands)
        self.tape.has_draws |= kind in DRAWS
        if kind in DRAWS and self._fixes_draws:
            return self._traced_instead(lambda: fixed_draw(func, args, options), operands)
        if is_traced and kind in DECOMPOSITIONS:
            result = self.execute(func, args, options)
            self._traced_instead(lambda: self._fill(result, DECOMPOSITIONS[kind](*args, **options)), operands)
            return result
        if is_traced and (func.is_view or kind in _UNMARKED_VIEWS or torch.Tag.inplace_view in func.tags):
            views = self.execute(func, args, options)
            if any(view.dtype != args[0].dtype for view in tensors_in(views)):
                raise self.places.here(self.function).refusal("complex numbers, and a number's bits, are not followed")
            return views
        if kind == _MASK_CHECK and not self.is_traced(args[1]):
            return self.execute(func, args, options)
        if kind == _ASSERTION and is_traced:  # the probe is no real input, so it need not pass
            return self._blank(self.execute(func, args, options).fill_(True))
        if kind in _BLANKS:
            return self._blank(self.execute(func, args, options))
        written = written_by(func, args, options) if gives_operand(func) else []
        return self._step(kind, func, args, options, lambda: (self.execute(func, args, options), written))

    def _activate(self, module: nn.Module, formula: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
        """One of our own activation modules, as a single step."""
        if self.is_paused:
            return formula(z)
        self.function = type(module).__name__
        return self.single_step("activation", lambda z, module: formula(z), (z, module), {})

    def single_step(
        self, kind: str, function: Callable[..., Tensor], args: tuple[Any, ...], options: dict[str, Any]
    ) -> Tensor:
        """Trace a function of `args[0]` whole, and none of the operations inside it."""
        self.is_paused = True
        try:

            def run() -> tuple[Tensor, list[Tensor]]:
                result = function(*args, **options)
                return result, [args[0]] * (memory_of(result) == memory_of(args[0]))

            result: Tensor = self._step(kind, function, args, options, run)
            return result
        finally:
            self.is_paused = False

    def _traced_instead(self, function: Callable[[], Any], operands: list[Tensor]) -> Any:
        """Trace a function's operations in place of the running one. Autograd does not see them."""
        before = self._detached
        if before is None:
            self._detached = {memory_of(tensor) for tensor in operands if self._is_detached(tensor)}
        try:
            with self:
                return function()
        finally:
            self._detached = before

    def _fill(self, results: Any, sources: Any) -> None:
        """The real operation has made the results, so that they have the strides that the model counts on."""
        for result, source in zip(tensors_in(results), tensors_in(sources), strict=False):
            self.is_paused = True
            self._blank(result)
            self.is_paused = False
            result.copy_(source)

    def _blank(self, tensor: Tensor) -> Tensor:
        self.tape.given[self._know(tensor)] = tensor.clone()
        return tensor

    def _step(self, kind: str, operation: Any, args: tuple[Any, ...], options: dict[str, Any], run: Run) -> Any:
        tape, operands = self.tape, tensors_in((args, options))
        is_traced = kind in DRAWS or any(map(self.is_traced, operands))
        arguments, settings = substituted((args, options), Tensor, self._operand)
        result, written = run()
        if not isinstance(result, Tensor | list | tuple | None):
            self.export(operands)
            return result

        has_gradients = torch.is_grad_enabled() or _in_autograd_function()
        results = {}
        for tensor in written or tensors_in(result):
            memory = memory_of(tensor)
            if written and memory not in self._traced:
                tape.written.update(register for register, _ in self._sharers[memory])
                self._written.add(memory)
            if not is_traced:
                results[self._know(tensor)] = tensor
                self._varying.update([memory] * any(map(self._varies, operands)))
                continue
            register = next(self._registers)
            results[register] = tensor
            if written:
                tape.has_own_gradients |= tensor.requires_grad and not has_gradients
                if memory not in self._traced:
                    self._traced[memory] = Contents(*max(self._sharers[memory], key=lambda known: known[1].numel()))
                self._traced[memory].write(register, tensor)
            else:
                self._traced[memory] = Contents(register, tensor)
        sources = items_in((arguments, settings), (Known, Traced))
        passes_gradient = has_gradients and kind != "detach" and kind not in DRAWS.keys() - {"native_dropout"}
        if (passes_gradient or written) and any(map(self._is_trainable, sources)):
            tape.trainable.update(results)
        place = self.places.here(self.function or kind.strip("_")) if is_traced else None
        tape.steps.append(TapeStep(kind, operation, arguments, settings, results, has_gradients, place))
        return result

    def _operand(self, tensor: Tensor) -> Known | Traced:
        if self.is_traced(tensor):
            return self._traced[memory_of(tensor)].read(tensor, self._is_detached(tensor))
        if id(tensor) not in self._known:
            register = self._know(tensor)
            self.tape.given[register] = tensor
            if tensor.requires_grad:
                self.tape.trainable.add(register)
        return Known(self._known[id(tensor)][0])

    def _know(self, tensor: Tensor) -> int:
        register = next(self._registers)
        self._known[id(tensor)] = register, tensor
        self._sharers.setdefault(memory_of(tensor), []).append((register, tensor))
        if memory_of(tensor) in self._written:
            self.tape.written.add(register)
        return register

    def _varies(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or memory_of(tensor) in self._varying

    def _is_trainable(self, operand: Known | Traced) -> bool:
        if isinstance(operand, Known):
            return operand.register in self.tape.trainable
        return not operand.is_detached and not self.tape.trainable.isdisjoint(operand.registers)

    def _is_detached(self, tensor: Tensor) -> bool:
        if self._detached is not None:
            return memory_of(tensor) in self._detached
        return tensor.is_floating_point() and not tensor.requires_grad and not _in_autograd_function()


class _Functions(TorchFunctionMode):
    """Sees calls as the user wrote them. Its mere presence also turns off the fused paths of torch's transformers."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        tracer, name = self._tracer, getattr(func, "__name__", "")
        if not tracer.is_paused and not isinstance(func, torch._ops.OpOverload):
            tracer.function = "" if name in _WHOLE_LAYERS else name.strip("_")
            tracer.tape.has_own_gradients |= name == "register_hook"
            if name in _EXPORTS:
                tracer.export([args[0]])
            if func is functional.batch_norm and (kwargs or {}).get("training"):
                reason = _NO_STATISTICS if args[1] is None else TRAINING_MODE
                raise tracer.places.here(name).refusal(reason)
            if func in (functional.rms_norm, torch.rms_norm) and args and tracer.is_traced(args[0]):
                return tracer.single_step("rms_norm", func, args, kwargs or {})
            if func is torch.lstm and args[0].dtype != widest_float(args[0]):  # oneDNN fuses all but float64
                wider = substituted(args, Tensor, lambda item: item.double() if item.is_floating_point() else item)
                return tuple(result.to(args[0].dtype) for result in func(*wider, **(kwargs or {})))
        return func(*args, **(kwargs or {}))


def _in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
