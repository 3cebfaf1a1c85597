"""Numba types that hold eight numbers and act on all of them at once.

They are LLVM vectors, which LLVM maps onto whatever the processor has (one AVX-512 register, two
AVX2 ones, four SSE2 or NEON ones). Lanes never mix, except in `total` and `anywhere`, and nothing
is reassociated or fused unless the code says `fma`: a lane's result depends on that lane alone.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numpy.typing import DTypeLike, NDArray

from sgdlimit.simd import elementwise

WIDTH = 8

# Inside compiled code only; to Python's type checker they are opaque.
Real: TypeAlias = Any
Bits: TypeAlias = Any
Pointer: TypeAlias = Any


def aligned(*shape: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Zeros of shape ``(*shape, WIDTH)``, on the 64-byte boundary that `lanes` needs."""
    size = math.prod(shape) * WIDTH
    raw = np.zeros(size + WIDTH, dtype)
    skip = -raw.ctypes.data % 64 // 8
    return raw[skip : skip + size].reshape(*shape, WIDTH)


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


_REAL, _BITS, _MASK = _Lanes(types.float64), _Lanes(types.uint64), _Lanes(types.boolean)
_VECTOR = {
    _REAL: ir.VectorType(ir.DoubleType(), WIDTH),
    _BITS: ir.VectorType(ir.IntType(64), WIDTH),
    _MASK: ir.VectorType(ir.IntType(1), WIDTH),
}
extending.register_model(_Lanes)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _VECTOR[kind])
)


def _widen(context: Any, builder: Any, value: Any, given: Any, wanted: _Lanes) -> Any:
    """The value itself if it has lanes, else a copy of the scalar in every lane."""
    if isinstance(given, _Lanes):
        return value
    scalar = context.cast(builder, value, given, wanted.element)
    first = builder.insert_element(_VECTOR[wanted](None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    signature = ir.FunctionType(vector, [vector] * len(values))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, values)


def _operator(symbol: Any, methods: dict[_Lanes, str], *comparison: str) -> None:
    def kind_of(operands: Any) -> Any:
        kinds = {kind for kind in operands if not isinstance(kind, types.Number)}
        return kinds.pop() if len(kinds) == 1 and kinds <= methods.keys() else None

    def typer(left: Any, right: Any) -> Any:
        kind = kind_of((left, right))
        return _MASK if kind and comparison else kind

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = kind_of(signature.args)
        pairs = zip(values, signature.args, strict=True)
        wide = [_widen(context, builder, value, given, kind) for value, given in pairs]
        return getattr(builder, methods[kind])(*comparison, *wide)

    extending.type_callable(symbol)(lambda context: typer)
    for operands in (_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes):
        extending.lower_builtin(symbol, *operands)(lower)


_operator(operator.add, {_REAL: "fadd", _BITS: "add"})
_operator(operator.sub, {_REAL: "fsub"})
_operator(operator.mul, {_REAL: "fmul"})
_operator(operator.truediv, {_REAL: "fdiv"})
_operator(operator.and_, {_BITS: "and_", _MASK: "and_"})
_operator(operator.or_, {_BITS: "or_", _MASK: "or_"})
_operator(operator.xor, {_BITS: "xor"})
_operator(operator.lshift, {_BITS: "shl"})
_operator(operator.rshift, {_BITS: "lshr"})
_operator(operator.lt, {_REAL: "fcmp_ordered"}, "<")
_operator(operator.le, {_REAL: "fcmp_ordered"}, "<=")
_operator(operator.ge, {_REAL: "fcmp_ordered"}, ">=")
_operator(operator.gt, {_REAL: "fcmp_ordered", _BITS: "icmp_unsigned"}, ">")


def _function(result: Any, operands: tuple[_Lanes, ...], emit: Callable[..., Any]) -> Any:
    """A function of lanes for compiled code. Scalar arguments are copied to every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triples = zip(values, signature.args, operands, strict=True)
        return emit(builder, *(_widen(context, builder, *triple) for triple in triples))

    typers: tuple[Callable[..., Any], ...] = (
        lambda context, a: (result(a), lower),
        lambda context, a, b: (result(a, b), lower),
        lambda context, a, b, c: (result(a, b, c), lower),
    )
    return extending.intrinsic(typers[len(operands) - 1])


def _sum(builder: Any, x: Any) -> Any:
    terms = [builder.extract_element(x, ir.IntType(32)(lane)) for lane in range(WIDTH)]
    while len(terms) > 1:
        terms = [builder.fadd(*terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return terms[0]


def _any(builder: Any, mask: Any) -> Any:
    packed = ir.IntType(WIDTH)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, packed), packed(0))


splat = _function(_REAL, (_REAL,), lambda builder, x: x)
sqrt = _function(_REAL, (_REAL,), lambda builder, x: _llvm(builder, "sqrt", x))
fabs = _function(_REAL, (_REAL,), lambda builder, x: _llvm(builder, "fabs", x))
negate = _function(_REAL, (_REAL,), lambda builder, x: builder.fneg(x))
copysign = _function(_REAL, (_REAL,) * 2, lambda builder, *x: _llvm(builder, "copysign", *x))
fma = _function(_REAL, (_REAL,) * 3, lambda builder, *x: _llvm(builder, "fmuladd", *x))
where = _function(_REAL, (_MASK, _REAL, _REAL), lambda builder, *x: builder.select(*x))
where_bits = _function(_BITS, (_MASK, _BITS, _BITS), lambda builder, *x: builder.select(*x))
as_real = _function(_REAL, (_BITS,), lambda builder, x: builder.bitcast(x, _VECTOR[_REAL]))
as_bits = _function(_BITS, (_REAL,), lambda builder, x: builder.bitcast(x, _VECTOR[_BITS]))
total = _function(types.float64, (_REAL,), _sum)
anywhere = _function(types.boolean, (_MASK,), _any)


def in_kernels(function: Any, on_lanes: Callable[..., Any], on_numbers: Callable[..., Any]) -> None:
    """Say what a function is in compiled code, where some argument has lanes and where none has."""

    def choose(*arguments: Any) -> Callable[..., Any]:
        return on_lanes if any(isinstance(kind, _Lanes) for kind in arguments) else on_numbers

    options = {"forceinline": True, "error_model": "numpy"}
    extending.overload(function, strict=False, jit_options=options)(choose)


in_kernels(elementwise.fma, lambda x, y, z: fma(x, y, z), lambda x, y, z: x * y + z)
in_kernels(elementwise.where, lambda c, x, y: where(c, x, y), lambda c, x, y: x if c else y)
in_kernels(elementwise.absolute, lambda x: fabs(x), lambda x: abs(x))
in_kernels(elementwise.square_root, lambda x: sqrt(x), lambda x: math.sqrt(x))


_NEGATION = {"strict": False, "jit_options": {"forceinline": True}}


@extending.overload(operator.neg, **_NEGATION)  # type: ignore[untyped-decorator]
def _minus(x: Any) -> Any:
    return (lambda x: negate(x)) if x == _REAL else None


def _polynomial(context: Any, x: Any, coefficients: Any) -> Any:
    """Σ coefficients[i]·x^i by Estrin's scheme, whose chains are shorter than Horner's."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        power = values[0]
        terms = [
            _widen(context, builder, value, types.float64, _REAL)
            for value in cgutils.unpack_tuple(builder, values[1])
        ]
        while len(terms) > 1:
            pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
            terms = [
                _llvm(builder, "fmuladd", *high, power, low) if high else low
                for low, *high in pairs
            ]
            power = builder.fmul(power, power)
        return terms[0]

    return _REAL(x, coefficients), lower


def _lanes(context: Any, array: Any, offset: Any) -> Any:
    """A pointer to the lanes of an `aligned` array, flattened, from number `offset` on."""
    kind = _Lanes(array.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.gep(builder.bitcast(data, _VECTOR[kind].as_pointer()), [values[1]])

    return types.CPointer(kind)(array, types.intp), lower


def _lane(context: Any, x: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return types.float64(_REAL, types.intp), lower


def _like(context: Any, x: Any, other: Any) -> Any:
    """x, which has lanes, if `other` has them too. Otherwise it is x's first lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(other, _Lanes):
            return values[0]
        return builder.extract_element(values[0], ir.IntType(32)(0))

    return other(_REAL, other), lower


def _with_lane(context: Any, x: Any, index: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return _REAL(_REAL, types.intp, types.float64), lower


lane = extending.intrinsic(_lane)
with_lane = extending.intrinsic(_with_lane)
like = extending.intrinsic(_like)
polynomial = extending.intrinsic(_polynomial)
lanes = extending.intrinsic(_lanes)
