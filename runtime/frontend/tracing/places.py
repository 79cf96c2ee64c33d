"""Where in the user's model something happens, from Python's stack."""

import linecache
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterable
from types import FrameType

import torch
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.layers import layer_name, require_features
from cumulantnet.runtime.frontend.tracing.tape import Place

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
            f"{advice if len(shape) == 1 else ''}"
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
