"""Layers as JSON values. Part of the file format: the only classes that a file can name, and their arguments."""

from typing import Any

from torch import nn
from torch.nn import functional

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet.runtime.analysis.flows import Flow
from cumulantnet.runtime.frontend.layers import has_hooks, keeps_forward, layer_name
from cumulantnet.runtime.networks.activations import NamedActivation, Polynomial, Quadratic
from cumulantnet.runtime.networks.invertible import InvertibleAffine, QuadraticCoupling

_MOST_NESTING = 100

_CONVOLUTION = "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode"
_POOLING = "kernel_size stride padding ceil_mode count_include_pad"
_BATCH_NORM = "num_features eps momentum affine track_running_stats"
_ENCODER = "d_model nhead dim_feedforward dropout activation layer_norm_eps batch_first norm_first bias"


def _family(pattern: str, arguments: str) -> dict[type[nn.Module], str]:
    return {getattr(nn, pattern.format(axes)): arguments for axes in (1, 2, 3)}


_ARGUMENTS: dict[type[nn.Module], str] = {
    nn.Sequential: "",
    nn.Linear: "in_features out_features bias",
    **_family("Conv{}d", _CONVOLUTION),
    nn.AvgPool1d: _POOLING,
    nn.AvgPool2d: f"{_POOLING} divisor_override",
    **_family("AdaptiveAvgPool{}d", "output_size"),
    **_family("BatchNorm{}d", _BATCH_NORM),
    nn.Dropout: "p inplace",
    **_family("Dropout{}d", "p inplace"),
    nn.AlphaDropout: "p inplace",
    nn.Flatten: "start_dim end_dim",
    nn.Unflatten: "dim unflattened_size",
    nn.Identity: "",
    Quadratic: "alpha",
    Polynomial: "coefficients",
    NamedActivation: "name",
    nn.ReLU: "inplace",
    nn.LeakyReLU: "negative_slope inplace",
    nn.GELU: "approximate",
    nn.SiLU: "inplace",
    nn.Tanh: "",
    nn.Sigmoid: "",
    nn.Softplus: "beta threshold",
    nn.ELU: "alpha inplace",
    **_family("ConvTranspose{}d", f"{_CONVOLUTION} output_padding"),
    nn.AvgPool3d: f"{_POOLING} divisor_override",
    **_family("MaxPool{}d", "kernel_size stride padding dilation return_indices ceil_mode"),
    **_family("AdaptiveMaxPool{}d", "output_size return_indices"),
    **_family("ConstantPad{}d", "padding value"),
    **_family("ZeroPad{}d", "padding"),
    **_family("ReflectionPad{}d", "padding"),
    **_family("ReplicationPad{}d", "padding"),
    **_family("CircularPad{}d", "padding"),
    nn.Upsample: "size scale_factor mode align_corners recompute_scale_factor",
    nn.PixelShuffle: "upscale_factor",
    nn.PixelUnshuffle: "downscale_factor",
    nn.ChannelShuffle: "groups",
    **_family("InstanceNorm{}d", _BATCH_NORM),
    nn.LayerNorm: "normalized_shape eps elementwise_affine bias",
    nn.RMSNorm: "normalized_shape eps elementwise_affine",
    nn.GroupNorm: "num_groups num_channels eps affine",
    **dict.fromkeys((nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU), "dim"),
    **dict.fromkeys((nn.ReLU6, nn.SELU, nn.Mish, nn.Hardswish, nn.Hardsigmoid), "inplace"),
    **dict.fromkeys((nn.LogSigmoid, nn.Softsign, nn.Tanhshrink), ""),
    **dict.fromkeys((nn.Hardshrink, nn.Softshrink), "lambd"),
    nn.CELU: "alpha inplace",
    nn.PReLU: "num_parameters",
    nn.RReLU: "lower upper inplace",
    nn.Hardtanh: "min_val max_val inplace",
    nn.Threshold: "threshold value inplace",
    nn.TransformerEncoderLayer: _ENCODER,
    nn.TransformerEncoder: "",
    Flow: "",
    **dict.fromkeys((InvertibleAffine, QuadraticCoupling), "width"),
}
# These may have a weight and no bias, though only newer releases of torch take that as an argument.
_NORMS = (*_family("BatchNorm{}d", ""), *_family("InstanceNorm{}d", ""), nn.GroupNorm)
_CLASSES = {kind.__name__: kind for kind in _ARGUMENTS}


def require_shallow(model: nn.Module) -> None:
    level, depth = {model}, 0
    while level := {child for layer in level for child in layer.children()}:
        require_at_most(depth := depth + 1, _MOST_NESTING, "the nesting of the model's layers", "flatten it")


def describe(layer: nn.Module, path: str = "") -> dict[str, Any]:
    kind = _kind(layer)
    if kind is None or not keeps_forward(layer, kind):
        raise CumulantNetError(
            f"cannot save {layer_name(path, layer)}: a model file holds no code, so it takes only the "
            f"supported torch layers and named or polynomial activations. Save the model's state_dict instead"
        )
    parts = layer.modules() if kind is nn.TransformerEncoderLayer else [layer]
    if any(has_hooks(part) or nn.utils.parametrize.is_parametrized(part) for part in parts):
        raise CumulantNetError(f"cannot save {layer_name(path, layer)}: remove its hooks or parametrizations")
    description: dict[str, Any] = {"type": kind.__name__, "training": layer.training}
    prefix = f"{path}." if path else ""
    if isinstance(layer, nn.Sequential):
        children = zip(layer._modules, layer, strict=True)
        description["layers"] = [[key, describe(child, prefix + key)] for key, child in children]
    elif isinstance(layer, nn.TransformerEncoder):
        description["layers"] = [describe(child, f"{prefix}layers.{key}") for key, child in enumerate(layer.layers)]
        description["norm"] = None if layer.norm is None else describe(layer.norm, f"{prefix}norm")
    elif isinstance(layer, nn.TransformerEncoderLayer):
        description["arguments"] = _encoder_arguments(layer, path)
    else:
        description["arguments"] = {
            key: layer.bias is not None if key == "bias" else getattr(layer, key) for key in _ARGUMENTS[kind].split()
        }
        if kind in _NORMS:
            description["arguments"]["bias"] = layer.bias is not None
    return description


def build(description: dict[str, Any]) -> nn.Module:
    if description["type"] not in _CLASSES:
        raise ValueError(f"it names the unknown layer {description['type']!r}")
    kind = _CLASSES[description["type"]]
    if kind is nn.TransformerEncoder:
        layers, norm = nn.ModuleList(map(build, description["layers"])), description["norm"]
        encoder = nn.TransformerEncoder(layers[0], 1, norm and build(norm), enable_nested_tensor=False)  # type: ignore[arg-type]
        encoder.layers, encoder.num_layers = layers, len(layers)
        encoder.training = layers.training = bool(description["training"])
        return encoder
    arguments = {key: description["arguments"][key] for key in _ARGUMENTS[kind].split()}
    layer = kind(**{key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()})
    if kind in _NORMS and not description["arguments"].get("bias", True):  # versions 1 and 2 do not say
        layer.register_parameter("bias", None)
    layer.train(bool(description["training"]))
    for key, child in description["layers"] if issubclass(kind, nn.Sequential) else ():
        layer.add_module(key, build(child))
    return layer


def _kind(layer: nn.Module) -> type[nn.Module] | None:
    return next((base for base in type(layer).__mro__ if base in _ARGUMENTS), None)


def _encoder_arguments(layer: nn.TransformerEncoderLayer, path: str) -> dict[str, Any]:
    """The layer keeps few of its arguments, so they are read from its parts, which must be the ones it made."""
    names: dict[Any, str] = {functional.relu: "relu", functional.gelu: "gelu"}
    attention = layer.self_attn
    try:
        values = (
            *(attention.embed_dim, attention.num_heads, layer.linear1.out_features, layer.dropout.p),
            *(names[layer.activation], layer.norm1.eps, attention.batch_first, layer.norm_first),
            layer.linear1.bias is not None,
        )
        arguments = dict(zip(_ENCODER.split(), values, strict=True))
        twin = nn.TransformerEncoderLayer(**arguments, device="meta").train(layer.training)  # type: ignore[arg-type]
    except (AttributeError, KeyError):
        twin = None
    if twin is None or _outline(twin) != _outline(layer):
        raise CumulantNetError(
            f'cannot save {layer_name(path, layer)}: its activation must be "relu" or "gelu", and its parts the '
            f"ones that it made, all in one mode. Save the model's state_dict instead"
        )
    return arguments


def _outline(layer: nn.TransformerEncoderLayer) -> list[object]:
    return [layer.self_attn.dropout, *((repr(part), part.training) for part in layer.children())]
