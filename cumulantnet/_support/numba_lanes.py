"""Explicit vectors for numba. Our inner loops are short and write many arrays, so LLVM leaves them scalar."""

import operator
import platform
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, codegen, config

# Without nnan and ninf, under which a diverged loss would look finite.
FAST_MATH = ("reassoc", "contract", "nsz")
_FEATURES = getattr(config, "CPU_FEATURES", None)  # set where numba is to compile for another processor
HAS_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES)
VECTOR_BYTES = 64 if HAS_AVX512 else 32
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH_BITS = 0x8040  # of MXCSR: subnormal results and operands count as zero
# numba's annotations do not describe what an intrinsic takes or gives.
intrinsic: Any = extending.intrinsic


class Lanes(types.Type):  # type: ignore[misc]
    """Consecutive floats in registers. They add, subtract and multiply, with each other and with scalars."""

    def __init__(self, real: Any, nbytes: int) -> None:
        self.real, self.count = real, 8 * nbytes // real.bitwidth
        self.vector = ir.VectorType(ir.FloatType() if real.bitwidth == 32 else ir.DoubleType(), self.count)
        super().__init__(f"Lanes({real} x {self.count})")


def _spread(builder: Any, value: Any, count: int) -> Any:
    blank = ir.VectorType(value.type, count)(None)
    single = builder.insert_element(blank, value, ir.IntType(32)(0))
    return builder.shuffle_vector(single, blank, ir.VectorType(ir.IntType(32), count)(None))


def as_lanes(context: Any, builder: Any, lanes: Lanes, kind: Any, value: Any) -> Any:
    if isinstance(kind, Lanes):
        return value
    return _spread(builder, context.cast(builder, value, kind, lanes.real), lanes.count)


def _define(function: Any, instruction: str) -> None:
    def result(left: Any, right: Any) -> Any:
        return next((kind for kind in (left, right) if isinstance(kind, Lanes)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(signature.args, values, strict=True)
        operands = [as_lanes(context, builder, signature.return_type, *pair) for pair in pairs]
        return getattr(builder, instruction)(*operands, flags=FAST_MATH)

    extending.type_callable(function)(lambda _: result)
    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        extending.lower_builtin(function, *kinds)(lower)


extending.register_model(Lanes)(lambda manager, lanes: extending.models.PrimitiveModel(manager, lanes, lanes.vector))
_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.isub, "fsub")
_define(operator.mul, "fmul")


def address_of(context: Any, builder: Any, array: Any, value: Any, index: Any, at: Any) -> Any:
    """Of `value[at]`. numba would copy the array's fields to the stack, and LLVM takes minutes over many copies."""
    is_tuple = isinstance(index, types.BaseTuple)
    pairs = zip(cgutils.unpack_tuple(builder, at), index, strict=True) if is_tuple else [(at, index)]
    indices = [context.cast(builder, code, kind, types.intp) for code, kind in pairs]
    if isinstance(array, types.CPointer):
        return builder.gep(value, indices)
    data, *axes = (context.data_model_manager[array].get(builder, value, name) for name in ("data", "shape", "strides"))
    shape, strides = (cgutils.unpack_tuple(builder, sizes) for sizes in axes)
    return cgutils.get_item_pointer2(context, builder, data, shape, strides, array.layout, indices)


def _masked(context: Any, builder: Any, action: str, signature: Any, values: Any) -> Any:
    """Load or store the first `live` lanes at `array[index]`. The arguments are (lanes, array, index, live)."""
    lanes, array, index, live = signature.args
    address, word = address_of(context, builder, array, values[1], index, values[2]), ir.IntType(32)
    limit = _spread(builder, context.cast(builder, values[3], live, types.int32), lanes.count)
    mask = builder.icmp_signed("<", ir.VectorType(word, lanes.count)(list(range(lanes.count))), limit)
    where = [builder.bitcast(address, lanes.vector.as_pointer()), word(lanes.real.bitwidth // 8), mask]
    operands = [*where, values[0]] if action == "load" else [values[0], *where]
    kind = ir.FunctionType(lanes.vector if action == "load" else ir.VoidType(), [o.type for o in operands])
    name = f"llvm.masked.{action}.v{lanes.count}f{lanes.real.bitwidth}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _zero_lanes(_: Any, like: Any, nbytes: Any) -> Any:
    if not isinstance(nbytes, types.IntegerLiteral):
        return None
    lanes = Lanes(like.dtype, nbytes.literal_value)
    return lanes(like, nbytes), lambda *_: lanes.vector(None)


def _four_lanes(_: Any, like: Any) -> Any:
    lanes = Lanes(like.dtype, like.dtype.bitwidth // 2)
    return lanes(like), lambda *_: lanes.vector(None)


def _interleave(_: Any, left: Any, right: Any, half: Any) -> Any:
    """The first or second `half` of both, lane by lane in turn."""
    if not isinstance(half, types.IntegerLiteral):
        return None
    start = half.literal_value * left.count // 2
    order = ir.VectorType(ir.IntType(32), left.count)([start + i // 2 + i % 2 * left.count for i in range(left.count)])
    return left(left, right, half), lambda _, builder, __, values: builder.shuffle_vector(*values[:2], order)


def _lane_count(_: Any, lanes: Any) -> Any:
    return types.intp(lanes), lambda context, *_: context.get_constant(types.intp, lanes.count)


def _load(_: Any, zero: Any, array: Any, index: Any, live: Any) -> Any:
    return zero(zero, array, index, live), lambda context, builder, *call: _masked(context, builder, "load", *call)


def _store(_: Any, value: Any, array: Any, index: Any, live: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if HAS_AVX512:
            _masked(context, builder, "store", signature, values)
        else:
            # Elsewhere a masked store is many times slower than a plain one, which a constant full mask becomes.
            full = context.get_constant(live, value.count)
            with builder.if_else(builder.icmp_signed(">=", values[3], full), likely=True) as branches:
                for branch, count in zip(branches, (full, values[3]), strict=True):
                    with branch:
                        _masked(context, builder, "store", signature, [*values[:3], count])
        return context.get_dummy_value()

    return types.none(value, array, index, live), lower


def _multiply_add(_: Any, left: Any, right: Any, term: Any) -> Any:
    """`left * right + term`, where the order matters: `left` waits for one instruction alone."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind, name = ir.FunctionType(left.vector, [left.vector] * 3), f"v{left.count}f{left.real.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.{name}"), values)

    return left(left, right, term), lower


def _lane_sum(_: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        real = lanes.vector.element
        name = f"llvm.vector.reduce.fadd.v{lanes.count}f{lanes.real.bitwidth}"
        add = cgutils.get_or_insert_function(builder.module, ir.FunctionType(real, [real, lanes.vector]), name)
        return builder.call(add, [real(0), values[0]], fastmath=FAST_MATH)

    return lanes.real(lanes), lower


def _control(builder: Any, action: str, modes: Any) -> Any:
    """Store or load the processor's floating-point modes. Only on x86 are subnormal numbers slow."""
    slot = cgutils.alloca_once_value(builder, modes)
    if _IS_X86:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{action}mxcsr")
        builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
    return builder.load(slot)


def _flush_subnormals(_: Any) -> Any:
    """For this thread, until `restore_subnormals` gets the result."""

    def lower(context: Any, builder: Any, *_: Any) -> Any:
        modes = _control(builder, "st", ir.IntType(32)(0))
        _control(builder, "ld", builder.or_(modes, modes.type(_FLUSH_BITS)))
        return modes

    return types.int32(), lower


def _restore_subnormals(_: Any, modes: Any) -> Any:
    return types.int32(types.int32), lambda context, builder, _, values: _control(builder, "ld", values[0])


def _zero_above(_: Any, lanes: Any, limit: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        is_above = builder.fcmp_ordered(">", values[0], as_lanes(context, builder, lanes, limit, values[1]))
        return builder.select(is_above, lanes.vector(None), values[0])

    return lanes(lanes, limit), lower


def _prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Ask for `pointer[index]` in the second cache. An address beyond the array does no harm."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, word = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, word(0), word(2), word(1)])
        return context.get_dummy_value()

    return types.none(pointer, index), lower


def _view(_: Any, pointer: Any, shape: Any) -> Any:
    """`numba.carray`, less the reference counting."""
    kind = types.Array(pointer.dtype, len(shape), "C")

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        view, sizes = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, values[1])
        strides = [context.get_constant(types.intp, pointer.dtype.bitwidth // 8)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        context.populate_array(view, data=values[0], shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
        return view._getvalue()

    return kind(pointer, shape), lower


zero_lanes, interleave = map(intrinsic(prefer_literal=True), (_zero_lanes, _interleave))
four_lanes, flush_subnormals, restore_subnormals = map(intrinsic, (_four_lanes, _flush_subnormals, _restore_subnormals))
zero_above, prefetch, multiply_add = map(intrinsic, (_zero_above, _prefetch, _multiply_add))
lane_count, load, store, lane_sum, view = map(intrinsic, (_lane_count, _load, _store, _lane_sum, _view))
