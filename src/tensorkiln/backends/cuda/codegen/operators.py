"""How each elementwise operation of the kernel IR is spelled in Triton and in CUDA C++."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.engine.dtypes import DType


class Spelling(NamedTuple):
    """Templates with a field for each operand. Without `cxx`, a GEMM that ends in it is left to Triton."""

    triton: str
    cxx: str | None = None


_INFIX = {"add": "+", "sub": "-", "mul": "*", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LIBDEVICE = "acos acosh asin asinh atan atanh cos cosh erf expm1 log rint sin sinh tan tanh"
_OURS = "mish quick_exp2 quick_tanh saturate sigmoid softplus"
INTEGER = {
    **{op: Spelling(f"{{}} {sign} {{}}", f"{{}} {sign} {{}}") for op, sign in _INFIX.items()},
    "div": Spelling("{} // {}", "{} / {}"),
    "max": Spelling("tl.maximum({}, {})", "{0} > {1} ? {0} : {1}"),
    "min": Spelling("tl.minimum({}, {})", "{0} < {1} ? {0} : {1}"),
    "max3": Spelling("largest_int8({}, {}, {})", "max(max({}, {}), {})"),
    "abs": Spelling("tl.abs({})", "{0} < 0 ? -{0} : {0}"),
    "select": Spelling("tl.where({}, {}, {})", "{} ? {} : {}"),
    "shl": Spelling("{} << {}"),
    "shr": Spelling("{} >> {}"),
}
FLOAT = {
    "div": Spelling("tl.div_rn({}, {})", "{} / {}"),
    "rem": Spelling("libdevice.fmod({}, {})", "fmodf({}, {})"),
    "pow": Spelling("libdevice.pow({}, {})", "powf({}, {})"),
    "max": Spelling("tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)", "larger({}, {})"),
    "min": Spelling("tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)", "smaller({}, {})"),
    "abs": Spelling("tl.abs({})", "fabsf({})"),
    "fma": Spelling("tl.fma({}, {}, {})", "fmaf({}, {}, {})"),
    "sqrt": Spelling("tl.sqrt_rn({})", "sqrtf({})"),
    **{op: Spelling(f"tl.{op}({{}})", f"{op}f({{}})") for op in ("exp", "floor", "ceil", "rsqrt")},
    **{op: Spelling(f"libdevice.{op}({{}})", f"{op}f({{}})") for op in _LIBDEVICE.split()},
    **{op: Spelling(f"{op}({{}})", f"{op}({{}})") for op in _OURS.split()},
}
DOUBLE = {
    "div": Spelling("{} / {}"),
    "sqrt": Spelling("tl.sqrt({})"),
    "sigmoid": Spelling("1.0 / (1.0 + tl.exp(-{}))"),
}


def spelling(op: str, dtype: DType) -> Spelling:
    """`dtype` is that of the operands."""
    if dtype == DType.FLOAT64 and op in DOUBLE:
        return DOUBLE[op]
    return FLOAT[op] if dtype.is_float and op in FLOAT else INTEGER[op]
