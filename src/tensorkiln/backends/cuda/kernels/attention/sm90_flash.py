"""Flash attention for sm_90, with TMA and warpgroup MMAs: see `sm90_flash.cuh`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.epilogue import Epilogue
from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, InexpressibleError, function
from tensorkiln.backends.cuda.codegen.cxx.operands import batch_places, rows_of
from tensorkiln.backends.cuda.codegen.cxx.tensor_maps import Matrix, matrix_of
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import Var, ceil_div, expr, extent_of, extents, never_negative
from tensorkiln.backends.cuda.ir.scalar import Scalar, loads, rewrite
from tensorkiln.backends.cuda.ir.steps import QK, Attention
from tensorkiln.backends.cuda.ir.storage import round_up
from tensorkiln.backends.cuda.kernels.attention.masks import key_terms, masks_of, varies_with
from tensorkiln.backends.cuda.kernels.gemm.wgmma import instruction, instruction_on_registers, registers
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Persistence

_WIDEST_HEAD = 128
_SHAPES = ((1, 2), (2, 1), (2, 2), (3, 1))  # consumer warpgroups, and blocks on an SM
_MOST_TERMS = 2
_RESERVED = 1280  # to align the ring buffers, and for their barriers
_STAGED_BYTES = 4 * 8 * 40 * 4  # for the outputs of one warpgroup


@dataclass(frozen=True)
class Tactic:
    """`groups` warpgroups have 64 queries each, and take `keys` keys at once. An SM runs `blocks` blocks."""

    groups: int
    blocks: int
    keys: int
    overlap: bool

    @property
    def turns(self) -> bool:
        """Whether the warpgroups take turns on the tensor cores. Two blocks on an SM drift apart unaided."""
        return self.blocks == 1

    def __str__(self) -> str:
        return f"attention {64 * self.groups}x{self.keys} tma b{self.blocks}" + " overlap" * self.overlap


@dataclass(frozen=True)
class _Operands:
    query: Matrix
    key: Matrix
    value: Matrix
    terms: list[Scalar]

    @property
    def key_bytes(self) -> int:
        return round_up(self.key.row_bytes.usual, 64)

    @property
    def value_bytes(self) -> int:
        return round_up(self.value.row_bytes.usual, 64)


@memoized_by_step
def _operands(step: Attention) -> _Operands:
    (row, column), (depth,), places = step.axes[-2:], step.qk.depth, batch_places(step)
    heads = (depth.extent.number, column.extent.number)
    if step.value.dtype.itemsize != 2 or not step.qk.left.dtype.is_float:
        raise InexpressibleError("it has no MMA for these types")
    if not all(head and head <= _WIDEST_HEAD for head in heads):
        raise InexpressibleError("a head is too wide")
    if not never_negative(step.key.extent - 1) or is_counted(step.size):
        raise InexpressibleError("there may be no keys")
    terms = key_terms(step, masks_of(step).inner, step.score)[:_MOST_TERMS]
    sides = ((step.qk.left, row, depth), (step.qk.right, step.key, depth), (step.value, step.key, column))
    query, key, value = (matrix_of(operand, places, *axes) for operand, *axes in sides)
    return _Operands(query, key, value, terms)


def reads_bias(step: Attention) -> bool:
    """Whether each score needs a load of its own."""
    without_terms = rewrite(step.score, {}, dict.fromkeys(_operands(step).terms, QK).get)
    return any(varies_with(load, step.key) for load in loads(without_terms))


def tactics(step: Attention, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    operands, costs = _operands(step), {}
    batch, rows, keys = extents(dims, step.batch, step.rows, [step.key])
    sizes = {round_up(math.ceil(keys / math.ceil(keys / most)), 16) for most in (64, 96, 128, 176, 208, 256)}
    for (groups, blocks), n in itertools.product(_SHAPES, sizes):
        alone = step.key.extent.number == keys <= n  # the scores are then gone before the sums start
        spare = registers(groups, blocks)[1] - n // 2 - operands.value_bytes // 4 * (not alone) - 28
        tactic = Tactic(groups, blocks, n, overlap=keys > n and spare >= n // 4)
        # ptxas wants the accumulators of one `wgmma` to fit in an even share of the registers.
        fits = spare >= 0 and n // 2 + 26 <= 512 // (blocks * (groups + 1)) // 8 * 8
        if fits and _slots(tactic, operands, target)[0]:
            seen = _keys_seen(step, 64 * groups, dims)
            costs[tactic] = _cycles(tactic, operands, batch * math.ceil(rows / (64 * groups)), seen, target)
    return ranked(costs, lambda tactic: (tactic.groups, tactic.blocks), 0.06)


def _keys_seen(step: Attention, height: int, dims: Mapping[str, int]) -> int:
    """By the middle tile of so many rows."""
    masks, (rows, keys) = masks_of(step), extents(dims, step.rows, [step.key])
    low, high = ({step.rows[0]: expr(row)} for row in ((rows - height) // 2, (rows + height) // 2))
    first = max([0, *(edge.substitute(low).evaluate(dims) for edge in masks.firsts)])
    return max(min([keys, *(edge.substitute(high).evaluate(dims) for edge in masks.lasts)]) - first, 1)


def _cycles(tactic: Tactic, operands: _Operands, tiles: int, keys: int, target: Target) -> float:
    """Fitted to the attention of five networks on an H200. `busy` is one warpgroup's time for a tile."""
    each_key = 4.1 + (operands.key_bytes + operands.value_bytes) / 186
    busy = math.ceil(keys / tactic.keys) * (tactic.keys * each_key + 100) + 570
    busy *= 1.1 if tactic.blocks == 1 and operands.key_bytes <= 64 else 1  # too little MMA for taking turns
    busy *= 0.93 if tactic.groups == 3 and operands.key_bytes <= 128 else 1  # a third hides more softmax
    each = math.ceil(tiles / target.processors)
    return 3000 + busy * (each * tactic.groups + 0.43 * math.ceil(each / tactic.blocks))


def _slots(tactic: Tactic, operands: _Operands, target: Target) -> tuple[int, int, int]:
    """The slots for keys and values, those for queries, and the bytes of shared memory."""
    room = (target.shared_bytes + 1024) // tactic.blocks - 1024
    query_bytes = 64 * tactic.groups * operands.key_bytes
    slot_bytes = tactic.keys * (operands.key_bytes + operands.value_bytes + 4 * max(len(operands.terms), 1))
    for slots, queries in ((4, 3), (3, 3), (3, 2), (2, 2), (2, 1)):
        needed = _RESERVED + tactic.groups * _STAGED_BYTES + queries * query_bytes + slots * slot_bytes
        if needed <= room:
            return slots, queries, needed
    return 0, 0, 0


def write(step: Attention, tactic: Tactic, target: Target) -> Candidate:
    operands, masks, arguments, dtype = _operands(step), masks_of(step), Arguments(), step.value.dtype
    slots, query_slots, shared = _slots(tactic, operands, target)
    key_width, value_width = (math.gcd(size, 128) for size in (operands.key_bytes, operands.value_bytes))
    epilogue, rows = Epilogue.widest(step, rows_of(step, None), 32), step.axes[-2].extent
    row_tiles = ceil_div(rows, 64 * tactic.groups)
    tiles, scale = extent_of(step.batch) * row_tiles, _scale(masks.inner)
    copying, multiplying = registers(tactic.groups, tactic.blocks)
    constants = {
        "GROUPS": tactic.groups,
        "N": tactic.keys,
        "V": epilogue.width,
        "OVERLAP": tactic.overlap,
        "TURNS": tactic.turns,
        "SLOTS": slots,
        "QUERY_SLOTS": query_slots,
        "SHARED_BYTES": shared,
        "DEPTH_BYTES": operands.key.row_bytes.usual,
        "KEY_BYTES": operands.key_bytes,
        "KEY_WIDTH": key_width,
        "VALUE_BYTES": operands.value_bytes,
        "VALUE_WIDTH": value_width,
        "TERMS": len(operands.terms),
        "BANDED": bool(masks.firsts or masks.lasts),
        "ROTATES": bool(masks.firsts or masks.lasts),
        "PADDED": masks.padding.number is None,
        "READS_BIAS": reads_bias(step),
        "SCALED": scale is not None,
        "EMPTY_IS_ZERO": step.empty_is_zero,
        "COPY_REGISTERS": copying,
        "PRODUCT_REGISTERS": multiplying,
    }
    members = [
        epilogue.text(arguments, operands.value_bytes // 2),
        *arguments.getters(tiles=tiles, row_tiles=row_tiles, rows=rows, keys=step.key.extent),
        *_loading(arguments, "query", operands.query, 64 * tactic.groups, key_width),
        *_loading(arguments, "key", operands.key, tactic.keys, key_width),
        *_loading(arguments, "value", operands.value, tactic.keys, value_width),
        *_scoring(arguments, step, operands.terms),
        function("float scale()", [f"return {arguments.real(scale or 1)};"]),
        instruction(step.qk.left.dtype, tactic.keys),
        instruction_on_registers(dtype, operands.value_bytes // 2),
    ]
    unit = Unit("sm90_flash", dtype, constants, members, 4 * (tactic.groups + 1), tactic.blocks, shared)
    candidate = unit.candidate(arguments, tiles, str(tactic), target)
    return dataclasses.replace(candidate, persistence=Persistence(tactic.blocks, 1))


def _scale(score: Scalar) -> float | None:
    """The positive factor, if the score is no more than that times Q·K."""
    if score.op not in ("mul", "div"):
        return 1.0 if score is QK else None
    value, factor = score.args[::-1] if score.op == "mul" and score.args[1].number is None else score.args
    if (inner := _scale(value)) is None or not 0 < (factor.number or 0) < math.inf:
        return None
    return float(inner * factor.number if score.op == "mul" else inner / factor.number)


def _loading(arguments: Arguments, name: str, matrix: Matrix, rows: int, width: int) -> list[str]:
    return [
        function(f"auto {name}_map()", [f"return {arguments.pointer(matrix.tiles(rows, width))};"]),
        function(f"int {name}_start(int batch)", [f"return {Body(arguments, {}).integer(matrix.start)};"]),
    ]


def _scoring(arguments: Arguments, step: Attention, terms: list[Scalar]) -> list[str]:
    masks, axes = masks_of(step), {"row": step.axes[-2], "key": step.key}
    places = batch_places(step) | {axis: expr(Var(name, axis.extent)) for name, axis in axes.items()}
    held = {QK: "qk"} | {term: f"terms[{number}]" for number, term in enumerate(terms)}

    def returning(header: str, value: Scalar, known: Mapping[Scalar, str]) -> str:
        body = Body(arguments, places, known.get)
        result = body.value(value)
        return function(header, [*body.lines, f"return {result};"])

    body, members = Body(arguments, places), []
    for name, pick, end, edges in (
        ("first", "max", "0", masks.firsts),
        ("last", "min", "keys() - 1", masks.lasts),
    ):
        lines = [f"key = {pick}(key, {body.integer(body.placed(edge))});" for edge in edges]
        members.append(function(f"int {name}_key(int row)", [f"int key = {end};", *lines, "return key;"]))
    written = [f"to[{number}] = {body.value(term)};" for number, term in enumerate(terms)]
    parameters = "int batch, int row, int key, float qk, const float* terms"
    return [
        *members,
        function("void terms(int batch, int key, float* to)", [*body.lines, *written]),
        returning("bool is_padding(int batch, int key)", masks.padding, {}),
        returning(f"float score({parameters})", step.score, held),
        returning(f"float inner_score({parameters})", masks.inner, held),
    ]
