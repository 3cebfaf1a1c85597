"""Numba types that hold several numbers, usually eight, and act on all of them at once.

They are LLVM vectors, which LLVM maps onto whatever the processor has (eight fill one AVX-512
register, two AVX2 ones, or four SSE2 or NEON ones). Lanes never mix, except in `total` and
`anywhere`, and nothing is reassociated or fused unless the code says `fma`: a lane's result depends
on that lane alone. As in NumPy, a number or a single lane is copied to match the other operands. So
one source serves every width.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numpy.typing import DTypeLike, NDArray

from sgdlimit.simd import elementwise

WIDTH = 8

# Inside compiled code only; to Python's type checker they are opaque.
Real: TypeAlias = Any
Bits: TypeAlias = Any
Pointer: TypeAlias = Any


_ALIGNMENT = 128  # Bytes, which is the size of the widest lanes.


def aligned(*shape: int, dtype: DTypeLike = np.float64, width: int = WIDTH) -> NDArray[Any]:
    """Zeros of shape ``(*shape, width)``, on the boundary in memory that `lanes` needs."""
    size = math.prod(shape) * width
    raw = np.zeros(size + _ALIGNMENT // 8, dtype)
    skip = -raw.ctypes.data % _ALIGNMENT // 8
    return raw[skip : skip + size].reshape(*shape, width)


_REAL, _BITS, _MASK = types.float64, types.uint64, types.boolean
_ELEMENTS = {_REAL: ir.DoubleType(), _BITS: ir.IntType(64), _MASK: ir.IntType(1)}
_INDEX = ir.IntType(32)


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"Lanes({element}, {width})")

    @property
    def vector(self) -> Any:
        return ir.VectorType(_ELEMENTS[self.element], self.width)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        """A variable may begin as a single lane, and gain more in a loop."""
        return Conversion.safe if other == _Lanes(self.element, 1) else None


extending.register_model(_Lanes)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, kind.vector)
)


def _width(*kinds: Any) -> int:
    return max((kind.width for kind in kinds if isinstance(kind, _Lanes)), default=1)


def _widen(context: Any, builder: Any, value: Any, given: Any, wanted: _Lanes) -> Any:
    """The value itself if it has those lanes, else a copy of it in every lane."""
    if given == wanted:
        return value
    if not isinstance(given, _Lanes):
        scalar = context.cast(builder, value, given, wanted.element)
        value = builder.insert_element(wanted.vector(None), scalar, _INDEX(0))
    elif given != _Lanes(wanted.element, 1):
        raise TypeError(f"{given} cannot be used as {wanted}")
    return builder.shuffle_vector(value, value, ir.VectorType(_INDEX, wanted.width)(None))


@extending.lower_cast(_Lanes, _Lanes)  # type: ignore[untyped-decorator]
def _cast(context: Any, builder: Any, given: _Lanes, wanted: _Lanes, value: Any) -> Any:
    return _widen(context, builder, value, given, wanted)


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    signature = ir.FunctionType(vector, [vector] * len(values))
    full_name = f"llvm.{name}.v{vector.count}f64"
    function = cgutils.get_or_insert_function(builder.module, signature, full_name)
    return builder.call(function, values)


def _operator(symbol: Any, methods: dict[Any, str], *comparison: str) -> None:
    def kind_of(operands: Any) -> _Lanes | None:
        others = [kind for kind in operands if not isinstance(kind, types.Number)]
        elements = {kind.element if isinstance(kind, _Lanes) else None for kind in others}
        if len(elements) != 1 or not elements <= methods.keys():
            return None
        return _Lanes(elements.pop(), _width(*operands))

    def typer(left: Any, right: Any) -> Any:
        kind = kind_of((left, right))
        return _Lanes(_MASK, kind.width) if kind and comparison else kind

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = kind_of(signature.args)
        assert kind is not None
        pairs = zip(values, signature.args, strict=True)
        wide = [_widen(context, builder, value, given, kind) for value, given in pairs]
        return getattr(builder, methods[kind.element])(*comparison, *wide)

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


def _function(result: Any, operands: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """A function for compiled code, from the elements of its result and of its operands."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wanted = (_Lanes(element, _width(*signature.args)) for element in operands)
        triples = zip(values, signature.args, wanted, strict=True)
        return emit(builder, *(_widen(context, builder, *triple) for triple in triples))

    def typed(*kinds: Any) -> Any:
        return _Lanes(result, _width(*kinds))(*kinds), lower

    typers: tuple[Callable[..., Any], ...] = (
        lambda context, a: typed(a),
        lambda context, a, b: typed(a, b),
        lambda context, a, b, c: typed(a, b, c),
    )
    return extending.intrinsic(typers[len(operands) - 1])


def _reinterpret(element: Any) -> Callable[..., Any]:
    return lambda builder, x: builder.bitcast(x, _Lanes(element, x.type.count).vector)


splat = _function(_REAL, (_REAL,), lambda builder, x: x)
sqrt = _function(_REAL, (_REAL,), lambda builder, x: _llvm(builder, "sqrt", x))
fabs = _function(_REAL, (_REAL,), lambda builder, x: _llvm(builder, "fabs", x))
negate = _function(_REAL, (_REAL,), lambda builder, x: builder.fneg(x))
copysign = _function(_REAL, (_REAL,) * 2, lambda builder, *x: _llvm(builder, "copysign", *x))
fma = _function(_REAL, (_REAL,) * 3, lambda builder, *x: _llvm(builder, "fmuladd", *x))
where = _function(_REAL, (_MASK, _REAL, _REAL), lambda builder, *x: builder.select(*x))
where_bits = _function(_BITS, (_MASK, _BITS, _BITS), lambda builder, *x: builder.select(*x))
as_real = _function(_REAL, (_BITS,), _reinterpret(_REAL))
as_bits = _function(_BITS, (_REAL,), _reinterpret(_BITS))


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
    return (lambda x: negate(x)) if isinstance(x, _Lanes) else None


def _table(builder: Any, numbers: tuple[float, ...]) -> list[Any]:
    """The numbers, from memory that LLVM cannot take to be constant.

    In numba's code each constant has an address of its own, which costs an instruction to load.
    """
    name = "sgdlimit_" + hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]
    if name not in builder.module.globals:
        kind = ir.ArrayType(ir.DoubleType(), len(numbers))
        made = ir.GlobalVariable(builder.module, kind, name)
        made.linkage, made.initializer = "linkonce_odr", kind(list(map(float, numbers)))
    table = builder.module.globals[name]
    return [builder.load(builder.gep(table, [_INDEX(0), _INDEX(i)])) for i in range(len(numbers))]


COEFFICIENTS: dict[Any, tuple[float, ...]] = {}  # Of each function that `polynomial` has made.


@functools.cache
def polynomial(coefficients: tuple[float, ...]) -> Any:
    """The function Σ coefficients[i]·x^i, by Estrin's scheme, whose chains are short."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        power, kind = values[0], signature.return_type
        terms = [_widen(context, builder, c, _REAL, kind) for c in _table(builder, coefficients)]
        while len(terms) > 1:
            pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
            terms = [
                _llvm(builder, "fmuladd", *high, power, low) if high else low
                for low, *high in pairs
            ]
            power = builder.fmul(power, power)
        return terms[0]

    function = extending.intrinsic(lambda context, x: (x(x), lower))
    COEFFICIENTS[function] = coefficients
    return function


@functools.cache
def pointers(width: int) -> Any:
    """The function (array, offset): a pointer to the lanes of an `aligned` array of this width,
    flattened, from number `offset` on."""

    def typer(context: Any, array: Any, offset: Any) -> Any:
        kind = _Lanes(array.dtype, width)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = context.make_array(array)(context, builder, values[0]).data
            return builder.gep(builder.bitcast(data, kind.vector.as_pointer()), [values[1]])

        return types.CPointer(kind)(array, types.intp), lower

    return extending.intrinsic(typer)


def _anywhere(context: Any, mask: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed = ir.IntType(mask.width)
        return builder.icmp_unsigned("!=", builder.bitcast(values[0], packed), packed(0))

    return types.boolean(mask), lower


def _like(context: Any, x: Any, other: Any) -> Any:
    """x, which has lanes, if `other` has them too. Otherwise it is x's first lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(other, _Lanes):
            return _widen(context, builder, values[0], x, other)
        return builder.extract_element(values[0], _INDEX(0))

    return other(x, other), lower


# The three functions below are for `WIDTH` lanes alone.
_USUAL = _Lanes(_REAL, WIDTH)


def _total(context: Any, x: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        terms = [builder.extract_element(values[0], _INDEX(lane)) for lane in range(WIDTH)]
        while len(terms) > 1:
            terms = [builder.fadd(*terms[i : i + 2]) for i in range(0, len(terms), 2)]
        return terms[0]

    return _REAL(_USUAL), lower


def _lane(context: Any, x: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return _REAL(_USUAL, types.intp), lower


def _with_lane(context: Any, x: Any, index: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return _USUAL(_USUAL, types.intp, _REAL), lower


anywhere = extending.intrinsic(_anywhere)
like = extending.intrinsic(_like)
total = extending.intrinsic(_total)
lane = extending.intrinsic(_lane)
with_lane = extending.intrinsic(_with_lane)
lanes = pointers(WIDTH)
