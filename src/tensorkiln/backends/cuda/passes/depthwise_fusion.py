"""Fusions after a depthwise convolution: the global pool of squeeze-and-excite, and a 1×1 convolution.

Both need the C++ kernels, and come after epilogue folding, whose results they copy.
"""

from __future__ import annotations

from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import Var, ceil_div, expr, exprs, extent_of, variables
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, load, loads, node, result, rewrite, walk
from tensorkiln.backends.cuda.ir.steps import (
    Depthwise,
    DotProduct,
    Gemm,
    Program,
    Reduce,
    Separable,
    Step,
    Store,
    readers_and_writers,
)
from tensorkiln.backends.cuda.ir.storage import dense, lanes, round_up
from tensorkiln.backends.cuda.kernels.depthwise import direct, separable
from tensorkiln.backends.cuda.kernels.native import native_tactics
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

_SMALLEST_CELL = 8  # pixels: with fewer, their partial sums would be about as many bytes
_MOST_WEIGHT_BYTES = 48 << 10  # which every block of a separable kernel reads
_MOST_TAPS = 25
# Its GEMM is slower than one on its own. That is made up for where it has few outputs, so that memory is the
# limit, and where it has so few bytes to multiply that the launch is.
_FEW_OUTPUTS, _LITTLE_WORK = 32, 40 << 20


def fuse_depthwise(program: Program, target: Target) -> None:
    readers, writers = readers_and_writers(program.steps)
    for step in [step for step in program.steps if isinstance(step, Depthwise)]:
        store = step.stores[0]
        if writers[store.target] != [step] or store.limits or is_counted(step.size):
            continue
        for reader in readers[store.target]:
            if type(reader) is Reduce and step.pooled is None:
                _take_pool(step, reader, target)
        if len(step.stores) == len(readers[store.target]) == 1 and store.target.role == "scratch":
            (reader,) = readers[store.target]
            if reader in program.steps and (joined := _joined(step, reader, target)) is not None:
                program.steps[program.steps.index(reader)] = joined
                program.steps.remove(step)


def _take_pool(step: Depthwise, pool: Reduce, target: Target) -> None:
    """Each thread also stores the sum of its patch, and the pool is left with those few."""
    store, (image, line, pixel, channel) = step.stores[0], step.axes
    links, axes = loads(pool.body), [axis for axis in pool.axes if axis.extent != 1]
    if pool.op != "add" or pool.side is not None or pool.body.dtype != DType.FLOAT32 or len(links) != 1:
        return
    if any(value.index for value in walk(pool.body) if value.op != "load") or step.dilations != (1, 1):
        return
    own = [axis for axis in (image, channel, line, pixel) if axis.extent != 1]
    theirs = [*axes, *(axis for axis in pool.window if axis.extent != 1)]
    if exprs(axis.extent for axis in own) != exprs(axis.extent for axis in theirs) or channel not in own:
        return
    places = dict(zip(own, exprs(theirs), strict=True))
    whole = extent_of(pool.window) == line.extent * pixel.extent
    if not whole or links[0] is not load(store.target, (at.substitute(places) for at in store.index)):
        return
    best = next(iter(native_tactics(direct, step, target, {})), None)
    if best is None or best.tall * best.wide < _SMALLEST_CELL:
        return
    cells = variables("cell", (ceil_div(line.extent, best.tall), ceil_div(pixel.extent, best.wide)))
    room = expr(round_up(channel.extent.usual, max(8, *(lanes(stored.dtype) for stored in step.writes()))))
    sums = dense((image.extent, *(cell.extent for cell in cells), room), DType.FLOAT32)
    term = rewrite(pool.body, {}, {links[0]: cast(store.value, links[0].dtype)}.get)
    index = (expr(image), expr(line) // best.tall, expr(pixel) // best.wide, expr(channel))
    step.stores.append(Store(sums, index, node("pooled", DType.FLOAT32, term, detail=(best.tall, best.wide))))
    pool.window, pool.body = (
        cells,
        load(sums, (expr(image).substitute(places), *exprs(cells), places[channel])),
    )


def _joined(step: Depthwise, gemm: Step, target: Target) -> Separable | None:
    """The GEMM with the depthwise layer as its left operand, where one block can hold all of its weights."""
    store, channel, dtype = step.stores[0], step.axes[-1], step.source.dtype
    if type(gemm) is not Gemm or not _is_pointwise(gemm, step) or store.target.dtype != dtype:
        return None
    weights, by_channel = gemm.main.right.stored, _has_only_tables(store.value, channel)
    if (
        target.arch < 80
        or dtype == DType.FLOAT32
        or not by_channel
        or extent_of(step.window).usual > _MOST_TAPS
    ):
        return None
    if weights.nbytes.usual > _MOST_WEIGHT_BYTES or not native_tactics(direct, step, target, {}):
        return None
    if gemm.columns[0].extent.usual > _FEW_OUTPUTS and gemm.macs.usual * dtype.itemsize > _LITTLE_WORK:
        return None
    *taps, padded = gemm.main.depth
    depth, rows = Var(padded.name, channel.extent), [axis for axis in gemm.rows if axis.extent != 1]
    places = dict(zip([axis for axis in step.axes[:-1] if axis.extent != 1], exprs(rows), strict=True))
    value = rewrite(store.value, {}, {result(step.body.dtype): step.unrolled_sum}.get)
    left = cast(rewrite(value, {**places, channel: expr(depth)}), dtype)
    joined = Separable(
        axes=gemm.axes,
        stores=gemm.stores,
        layers=step.layers + gemm.layers,
        precision=gemm.precision,
        macs=step.macs + gemm.macs,
        rows=gemm.rows,
        columns=gemm.columns,
        main=DotProduct((*taps, depth), left, rewrite(gemm.main.right, {padded: expr(depth)})),
        depthwise=step,
    )
    return joined if native_tactics(separable, joined, target, {}) else None


def _has_only_tables(epilogue: Scalar, channel: Var) -> bool:
    """Whether all that it reads beside the sums are constants for each channel."""
    indices = (at for value in walk(epilogue) for at in value.index)
    return all(each.stored.recipe for each in loads(epilogue)) and all(
        at.leaves <= {channel} for at in indices
    )


def _is_pointwise(gemm: Gemm, step: Depthwise) -> bool:
    """Whether its rows are the step's pixels and its K their channels, which its epilogue does not read."""
    store, (*taps, depth), left, right = step.stores[0], gemm.main.depth, gemm.main.left, gemm.main.right
    own, rows = ([axis for axis in axes if axis.extent != 1] for axes in (step.axes[:-1], gemm.rows))
    if [axis.extent for axis in own] != [axis.extent for axis in rows] or extent_of(
        (*taps, *gemm.batch)
    ) != 1:
        return False
    places = {**dict(zip(own, exprs(rows), strict=True)), step.axes[-1]: expr(depth)}
    return (
        left is load(store.target, (at.substitute(places) for at in store.index))
        and 0 <= depth.extent.usual - step.axes[-1].extent.usual < lanes(left.dtype)
        and right.op == "load"
        and right.stored.recipe is not None
        and not (gemm.side or gemm.start)
        and all(each.stored is not store.target for each in loads(*gemm.values))
    )
