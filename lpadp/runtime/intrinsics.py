"""Operations that compiled code needs and Numba lacks, written in LLVM's own terms."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 4


@intrinsic  # type: ignore[untyped-decorator]
def select(typing_context: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise` for integers, never compiled as a branch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        choice = builder.select(*arguments)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def assume(typing_context: Any, fact: Any) -> Any:
    """Tell the compiler something that is always true."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.assume(arguments[0])
        return context.get_dummy_value()

    return types.none(types.boolean), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, array: Any, position: Any) -> Any:
    """Ask the processor to load an entry. A position out of range does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(builder.gep(data, [arguments[1]]), byte)
        builder.call(call, [address, word(0), word(3), word(1)])  # To read, keep, and as data.
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def short_loop(typing_context: Any) -> Any:
    """Keep the enclosing loop as written. Over a few entries, SIMD and unrolling only cost time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind"))
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic  # type: ignore[untyped-decorator]
def call_address(typing_context: Any, address: Any, argument: Any) -> Any:
    """Call a C function of one int64 by its address, which is data and so can be cached."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        function = builder.inttoptr(arguments[0], ir.FunctionType(word, [word]).as_pointer())
        return builder.call(function, [arguments[1]])

    return types.int64(types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def short_dot(typing_context: Any, left: Any, right: Any) -> Any:
    """Over the length of `left`, a multiple of LANES. LLVM's own SIMD loops suit longer ones."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), LANES)
        arrays = [
            context.make_array(kind)(context, builder, array)
            for kind, array in zip(signature.args, arguments, strict=True)
        ]
        total = cgutils.alloca_once_value(builder, vector([0.0] * LANES))
        count = arrays[0].nitems
        with cgutils.for_range(builder, builder.udiv(count, count.type(LANES))) as loop:
            starts = [builder.bitcast(array.data, vector.as_pointer()) for array in arrays]
            one, other = (builder.load(builder.gep(s, [loop.index]), align=8) for s in starts)
            builder.store(builder.fadd(builder.load(total), builder.fmul(one, other)), total)
        a, b, c, d = (
            builder.extract_element(builder.load(total), ir.IntType(32)(i)) for i in range(LANES)
        )
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(left, right), generate


@intrinsic  # type: ignore[untyped-decorator]
def pointer(typing_context: Any, address: Any) -> Any:
    """An address as the pointer that `numba.carray` takes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def as_tuple(typing_context: Any, array: Any, like: Any) -> Any:
    """The first entries of a contiguous array, as a tuple as long as the tuple `like`."""
    result = types.UniTuple(array.dtype, len(like))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        places = [builder.gep(data, [ir.IntType(64)(entry)]) for entry in range(len(like))]
        return context.make_tuple(builder, result, list(map(builder.load, places)))

    return result(array, like), generate
