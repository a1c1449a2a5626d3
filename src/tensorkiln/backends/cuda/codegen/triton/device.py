"""Functions that generated kernels call. Only the compiler's own processes import this module."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"

import triton
import triton.language as tl
from triton.language.extra import libdevice as libdevice


@triton.jit
def wait_for_inputs():
    """Programmatic dependent launch: waits for the kernels before this one, and lets the next one start."""
    tl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r,~{memory}", [], tl.int32, False, 1
    )


@triton.jit
def start_next_kernel():
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r,~{memory}", [], tl.int32, False, 1
    )


@triton.jit
def wait_for_counter(counter, least):
    """Waits until other blocks have raised an int64 that far. What they wrote before is then visible."""
    tl.inline_asm_elementwise(
        """{ .reg .pred p; .reg .s64 seen; mov.u32 $0, %tid.x; setp.ne.u32 p, $0, 0; @p bra done;
        again: ld.acquire.gpu.global.s64 seen, [$1]; setp.lt.s64 p, seen, $2; @p bra again; done: }""",
        "=&r,l,l,~{memory}",
        [counter.to(tl.int64), least],
        tl.int32,
        False,
        1,
    )
    tl.debug_barrier()


@triton.jit
def raise_counter(counter):
    """Adds 1 to an int64, once every thread of the block has made its stores."""
    tl.debug_barrier()
    tl.inline_asm_elementwise(
        """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;
        @p fence.acq_rel.gpu; @p red.relaxed.gpu.global.add.u64 [$1], 1; }""",
        "=&r,l,~{memory}",
        [counter.to(tl.int64)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def nanoseconds():
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)


@triton.jit
def saturate(x):
    """Rounds to nearest even and clamps to int8."""
    return saturate_singly(x) if x.numel < 4 else saturate_by_fours(x)


@triton.jit
def saturate_by_fours(x):
    return tl.inline_asm_elementwise(
        """{ .reg .s32 a, b, c, d; .reg .b32 t;
        cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
        cvt.pack.sat.s8.s32.b32 t, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, t; }""",
        "=r,r,r,r,r",
        [x],
        tl.int8,
        True,
        4,
    )


@triton.jit
def saturate_singly(x):
    """Also takes the place of `saturate` before sm_72."""
    return libdevice.rint(tl.minimum(tl.maximum(x, -128.0), 127.0)).to(tl.int8)


@triton.jit
def to_float8(x):
    """Rounds to nearest even and saturates. On sm_89, Triton's own conversion rounds twice, through FP16."""
    return float8_singly(x) if x.numel < 4 else float8_by_fours(x)


@triton.jit
def float8_by_fours(x):
    bits = tl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high}; }""",
        "=r,r,r,r,r",
        [x],
        tl.int8,
        True,
        4,
    )
    return bits.to(tl.float8e4nv, bitcast=True)


@triton.jit
def float8_singly(x):
    pair = tl.inline_asm_elementwise(
        "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", "=h,r", [x], tl.int16, True, 1
    )
    return pair.to(tl.int8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def int8_to_float(q):
    """Goes through int32, because the direct conversion runs on the slow unit.

    Triton also moves a change of layout ahead of a widening, and so makes it on bytes.
    """
    return tl.inline_asm_elementwise("cvt.rn.f32.s32 $0, $1;", "=r,r", [q.to(tl.int32)], tl.float32, True, 1)


@triton.jit
def largest_int8(a, b, c):
    singly = tl.maximum(tl.maximum(a, b), c).to(tl.int8)
    return singly if singly.numel < 4 else largest_by_fours(a, b, c)


@triton.jit
def largest_by_fours(a, b, c):
    """From sm_90 on: the high byte of the larger of two int16 is the larger high byte."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 odd, even, x, y, z;
        max.s16x2 odd, $1, $2; max.s16x2 odd, odd, $3;
        shl.b32 x, $1, 8; shl.b32 y, $2, 8; shl.b32 z, $3, 8;
        max.s16x2 even, x, y; max.s16x2 even, even, z;
        prmt.b32 $0, even, odd, 0x7351; }""",
        "=r,r,r,r",
        [a, b, c],
        tl.int8,
        True,
        4,
    )


@triton.jit
def quick_exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def quick_reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def quick_tanh(x):
    """From sm_75 on."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def floor_divide(a, b):
    return a // b - ((a % b != 0) & ((a < 0) != (b < 0))).to(tl.int32)


@triton.jit
def sigmoid(x):
    return quick_reciprocal(1.0 + quick_exp2(x * -1.4426950408889634))


@triton.jit
def softplus(x):
    return tl.where(x > 20.0, x, libdevice.log1p(tl.exp(tl.minimum(x, 20.0))))


@triton.jit
def mish(x):
    """x × tanh(log(1 + e)) is x × n / (n + 2), with n = e × (e + 2) and e = exp(x)."""
    e = quick_exp2(tl.minimum(x * 1.4426950408889634, 30.0))
    n = e * (e + 2.0)
    return x * n * quick_reciprocal(n + 2.0)


@triton.jit
def keep_wide(x):
    """Hides from LLVM that `x` came from FP16, so that a maximum or minimum of it stays in FP32.

    ptxas 12.8 joins two of those on FP16 pairs into one instruction for sm_90, and there loses the sign of a
    negative constant in one half of a pair, such as a pool's padding.
    """
    if x.dtype == tl.float32:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return x


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def combine_add(x, axis: tl.constexpr):
    return tl.sum(x, axis, keep_dims=True)


@triton.jit
def combine_mul(x, axis: tl.constexpr):
    return tl.reduce(x, axis, _times, keep_dims=True)


@triton.jit
def combine_max(x, axis: tl.constexpr):
    return tl.reduce(keep_wide(x), axis, _larger, keep_dims=True)


@triton.jit
def combine_min(x, axis: tl.constexpr):
    return tl.reduce(keep_wide(x), axis, _smaller, keep_dims=True)


@triton.jit
def running_add(x):
    return tl.cumsum(x, 1)


@triton.jit
def running_mul(x):
    return tl.cumprod(x, 1)
