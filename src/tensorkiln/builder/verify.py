"""Every build runs its engine beside the source model, and fails rather than hand over a wrong one.

The source is run as it was read, but for `graph/corrections.py`. An engine may differ from it by
what its rounding explains: that is measured by simulating the GPU's arithmetic, with the plain meaning of
each operator, beside the graph that it was quantized from.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import Run, compile_model
from tensorkiln.builder.examples import examples, misfit
from tensorkiln.engine.errors import BuildError, InputError, ModelError, OutOfMemoryError
from tensorkiln.engine.memory import require_host_memory
from tensorkiln.engine.progress import warn
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.precision import GEMMS, simulate
from tensorkiln.graph.query import (
    INTEGER_GEMMS,
    SHAPE_READERS,
    attribute,
    has_subgraphs,
    is_float,
    operands,
    outer_inputs,
    with_subgraphs,
)
from tensorkiln.graph.sweep import RANDOM
from tensorkiln.runtime.cpu import CpuProgram
from tensorkiln.runtime.engine import Engine

# The error that is always allowed, as a share of the output's root mean square.
_FLOOR = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 5e-2, "int8": 1e-1, "fp8": 1.5e-1}
# One rounding of the arithmetic. Inputs are nudged by it, to see how much the model magnifies it.
_NUDGE = {"fp32": 2**-20, "fp16": 2**-10, "bf16": 2**-8, "int8": 2**-8, "fp8": 2**-4}
_MARGIN = 4
_RUINED = 0.5  # an error that is worth a warning, even where rounding explains it
_HALF_HARMS = 2  # times the error of an INT8 engine whose floats are all FP32
_LARGE_BATCH = 16
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_JUMPING = frozenset(
    """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual Hardmax If Less LessOrEqual Loop MaxUnpool Mod
    NonMaxSuppression NonZero Round Shrink Sign ThresholdedRelu TopK Unique""".split()  # noqa: SIM905
)


def _plain(model: ir.Model) -> Run:
    return compile_model(model, integers=False)


@dataclass(frozen=True)
class _Models:
    source: ir.Model
    cleaned: ir.Model
    portable: ir.Model
    rounding: str
    precision: str

    def lost_to_rounding(self, feeds: Mapping[str, Array], inner: Collection[str] = ()) -> dict[str, float]:
        """Against the cleaned graph: against the source, a wrong rewrite would pass for rounding."""
        simulated = _plain(with_outputs(simulate(self.portable, self.precision), inner))
        return _errors(simulated(feeds), _plain(with_outputs(self.cleaned, inner))(feeds))

    def notable_losses(self, feeds: Mapping[str, Array]) -> dict[str, float]:
        """Those worth a warning. In INT8: a ruined tensor, or one that FP16 harms more than integers do."""
        smooth = _ahead_of_jumps(self.portable)
        lost = self.lost_to_rounding(feeds, smooth)
        lost = {name: loss for name, loss in lost.items() if name in smooth and loss > _FLOOR[self.precision]}
        if not lost or self.precision in ("fp16", "bf16"):
            return lost
        # The nudge tips some of the roundings to integers, as FP16 does where it is harmless.
        without_half = _plain(with_outputs(self.portable, lost))(_nudged(feeds, "fp16"))
        usual = _errors(without_half, _plain(with_outputs(self.cleaned, lost))(feeds))
        return {name: loss for name, loss in lost.items() if loss > min(_HALF_HARMS * usual[name], _RUINED)}

    def compare(
        self,
        outputs: Mapping[str, Any],
        reference: Run,
        expected: Mapping[str, Any],
        feeds: Mapping[str, Array],
    ) -> tuple[dict[str, float], list[str]]:
        """The error of each output, and those whose error rounding does not explain."""
        errors, floor = _errors(outputs, expected), _FLOOR[self.rounding]
        if not (suspects := [name for name, error in errors.items() if error > floor]):
            return errors, []
        explained = _errors(reference(_nudged(feeds, self.rounding)), expected)
        if self.precision != "fp32":
            lost = self.lost_to_rounding(feeds)
            explained = {name: max(error, lost[name]) for name, error in explained.items()}
        return errors, [name for name in suspects if errors[name] > floor + _MARGIN * explained[name]]


# The error of each output, those that rounding does not explain, and the models and feeds that gave them.
_Compared: TypeAlias = tuple[dict[str, float], list[str], _Models, Mapping[str, Array]]


def check_against_source(
    engine: Engine,
    source: ir.Model,
    cleaned: ir.Model,
    portable: ir.Model,
    sample: Mapping[str, Array] | None,
) -> dict[str, Any]:
    """Returns the report's entry. Without a real `sample`, it makes one up."""
    rounding = "fp16" if engine.precision == "fp32" and _computes_in_half(source) else engine.precision
    entry = _check(engine, _Models(source, cleaned, portable, rounding, engine.precision), sample)
    plans = {"cpu": "not run"} | {plan.target: "compiled only" for plan in engine.data.cuda}
    if entry["status"] != "skipped":
        on_cpu = "simulator" if engine.simulated else "cpu"
        plans[on_cpu if isinstance(engine.executor, CpuProgram) else engine.executor.plan.target] = "run"
    return entry | {"plans": plans}


def check_against_graph(engine: Engine, portable: ir.Model) -> bool:
    """For a plan that is made when the source model is gone. Returns whether it could be compared."""
    if any(map(_is_random, portable.graph.all_nodes())):
        warn("The new plan was not checked. The model draws random numbers.")
        return False
    models = _Models(portable, portable, portable, engine.precision, engine.precision)
    try:
        compare = _first_that_runs(engine, models, examples(engine))
    except (InputError, ModelError, OutOfMemoryError) as error:
        warn(f"The new plan was not checked. Its graph did not run on an example. {error.message}")
        return False
    errors, suspects, *_ = compare()
    jumping = _jumping_outputs(portable)
    for name in sorted(suspects, key=jumping.__contains__)[:1]:
        found = f"Output {name!r} on {engine.device} differs from the graph's by {_amount(errors[name])}."
        if name not in jumping:
            raise BuildError(
                f"{found} Rounding does not explain that, so nothing was written.",
                hint="Please report this, with the output of `tensorkiln doctor --self-test`.",
            )
        warn(f"{found} It depends on a threshold or a ranking, so this may be harmless.")
    return True


def _check(engine: Engine, models: _Models, sample: Mapping[str, Array] | None) -> dict[str, Any]:
    if any(map(_is_random, models.portable.graph.all_nodes())):
        return _skipped("The model draws random numbers.")
    try:
        compare = _first_that_runs(engine, models, [sample] if sample else examples(engine))
    except (InputError, ModelError, OutOfMemoryError) as error:
        return _skipped(f"The source model did not run on an example. {error.message}")
    errors, suspects, models, feeds = compare()
    entry = {"status": "passed", "data": "calibration" if sample else "made up", "relative_error": errors}
    jumping, precision = _jumping_outputs(models.portable), engine.precision
    given_ranges = not sample and engine.data.report.get("calibration")
    if given_ranges and (found := misfit(engine, models.cleaned, models.portable, feeds)):
        advice = "The ranges may be of other weights or another preprocessing. Calibrate anew on data."
        return _doubted(entry, found, advice)
    if not suspects and precision != "fp32":
        if sample:
            smooth = _ahead_of_jumps(models.portable)
            losses = {name: error for name, error in errors.items() if error > _RUINED and name in smooth}
        else:
            losses = models.notable_losses(feeds)
        for name in losses:
            what = f"{'output' if name in errors else 'tensor'} {name!r}"
            found = f"In {precision.upper()}, {what} differs from FP32's by {_amount(losses[name])}"
            if sample:  # the guard allowed it
                return _doubted(entry, f"{found} on a calibration sample.", "Lower max_drop.", "inaccurate")
            advice = "Give calibration data, and the guard will keep in a higher precision what needs it."
            return _doubted(entry, f"{found} with the GPU's arithmetic. The inputs were made up.", advice)
    if not suspects:
        return entry

    steady = [name for name in suspects if name not in jumping]
    name = (steady or suspects)[0]
    by = _amount(errors[name])
    found = f"Output {name!r} of the engine on {engine.device} differs from the source model's by {by}."
    if steady and (sample or models.rounding == "fp32"):
        raise BuildError(
            f"{found} Rounding does not explain that, so no engine was made.",
            hint="This is a fault of tensorkiln's: please report it with the model. Another precision or "
            "device may work. To get the engine all the same, pass check=False (--no-check).",
        )
    why = "The inputs were made up" if steady else "It depends on a threshold or a ranking"
    return _doubted(entry, f"{found} {why}.", "This may be harmless: compare them on real data.")


def _amount(error: float) -> str:
    return f"{error:.2%} of its size" if math.isfinite(error) else "its shape, or by NaN or infinity"


def _doubted(entry: dict[str, Any], reason: str, advice: str, status: str = "inconclusive") -> dict[str, Any]:
    warn(f"{reason} {advice}")
    return entry | {"status": status, "reason": reason}


def _skipped(reason: str) -> dict[str, Any]:
    warn(f"The engine was not checked against its source. {reason}")
    return {"status": "skipped", "reason": reason}


def _first_that_runs(
    engine: Engine, models: _Models, trials: Iterable[Mapping[str, Array]]
) -> Callable[[], _Compared]:
    """Runs the source, and returns the rest of the comparison, whose failures are the engine's."""
    failures = []
    for feeds in trials:
        try:
            return _start_comparison(engine, models, feeds)
        except InputError as error:
            failures.append(error)
    raise failures[0]


def _start_comparison(engine: Engine, models: _Models, feeds: Mapping[str, Array]) -> Callable[[], _Compared]:
    if spot := _spot_check(engine, models, feeds):
        return lambda: spot
    require_host_memory(engine.data.cpu.arena, "Running it at the tuned shapes")
    expected = (reference := _plain(models.source))(feeds)
    return lambda: (*models.compare(_run(engine, feeds), reference, expected, feeds), models, feeds)


def _spot_check(engine: Engine, models: _Models, feeds: Mapping[str, Array]) -> _Compared | None:
    """Compares three rows of a large batch. None if they do not pass.

    The CPU then need not compute the others. A model that mixes the rows of its batch, or that runs at no
    other size, does not pass this way.
    """
    batches = {np.shape(array)[:1] for array in feeds.values()}
    if len(batches) != 1 or (batch := batches.pop()) < (_LARGE_BATCH,):
        return None
    rows = [0, batch[0] // 2, batch[0] - 1]
    few = {name: array[rows] for name, array in feeds.items()}
    source, cleaned, portable = map(_of_any_batch, (models.source, models.cleaned, models.portable))
    try:
        expected = (reference := _plain(source))(few)
        outputs = engine.run(dict(feeds))
        if any(not isinstance(array, np.ndarray) or array.shape[:1] != batch for array in outputs.values()):
            return None
        freed = dataclasses.replace(models, cleaned=cleaned, portable=portable)
        errors, suspects = freed.compare(
            {name: array[rows] for name, array in outputs.items()}, reference, expected, few
        )
    except (InputError, ModelError):
        return None
    if suspects:
        return None
    if models.precision != "fp32":  # the checks that follow run our graphs, which may have the batch built in
        try:
            _plain(cleaned)(few)
        except (InputError, ModelError):
            return errors, [], models, feeds
    return errors, [], freed, few


def _of_any_batch(model: ir.Model) -> ir.Model:
    """A copy that states no size on a first axis."""
    model = model.clone()
    for value in (
        *model.graph.inputs,
        *(value for node in model.graph.all_nodes() for value in node.outputs),
    ):
        if value.shape and not value.is_initializer():
            value.shape = ir.Shape([None, *value.shape[1:]])
    return model


def _computes_in_half(source: ir.Model) -> bool:
    """Such a source rounds more than the engine does, since cleaning widens it to FP32."""
    types = {value.dtype for node in source.graph.all_nodes() for value in operands(node)}
    casts = {attribute(node, "to") for node in source.graph.all_nodes() if node.op_type == "Cast"}
    return not (types | casts).isdisjoint([ir.DataType.FLOAT16, ir.DataType.BFLOAT16])


def _is_random(node: ir.Node) -> bool:
    return len(operands(node)) == 3 if node.op_type == "Dropout" else node.op_type in RANDOM


def _run(engine: Engine, feeds: Mapping[str, Array]) -> dict[str, Any]:
    try:
        return engine.run(dict(feeds))
    except (InputError, ModelError) as error:
        raise BuildError(
            f"The engine fails on an input that the source model takes. {error.message}", error.hint
        ) from error


def _nudged(feeds: Mapping[str, Array], rounding: str) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {
        name: np.asarray(array * (1 + _NUDGE[rounding] * random.choice([-1, 1], array.shape)), array.dtype)
        if array.dtype.kind == "f"
        else array
        for name, array in feeds.items()
    }


def _errors(found: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, float]:
    return {name: _relative_error(found.get(name), truth) for name, truth in expected.items()}


def _relative_error(found: Any, truth: Any) -> float:
    """To three digits, so that the report does not depend on the order of a sum."""
    if not isinstance(truth, np.ndarray) or truth.dtype.kind not in "biuf":
        return 0.0
    if np.shape(found) != truth.shape:
        return math.inf
    finite = np.isfinite(truth)
    wanted, got = truth[finite].astype(np.float64), np.asarray(found)[finite].astype(np.float64)
    if not np.isfinite(got).all():
        return math.inf
    if not wanted.size:
        return 0.0
    unit = max(np.abs(wanted).max(), np.abs(got).max(), 1.0)
    noise, signal = (np.sqrt(np.mean(np.square(values / unit))) for values in (got - wanted, wanted))
    return float(f"{noise / max(signal, 1e-3 / unit):.3g}")


def _jumping_outputs(model: ir.Model) -> set[str | None]:
    """The outputs in which the least change of a float can make a large difference."""
    continuous = set(model.graph.inputs)
    jumping: set[ir.Value] = set()
    for node in model.graph:
        read = set(operands(node))
        if node.op_type in ("Shape", "Size") and not read & jumping:
            continue
        branches = has_subgraphs(node)
        if branches or read & continuous:
            continuous.update(node.outputs)
            if branches or read & jumping or _jumps(node):
                jumping.update(node.outputs)
    return {value.name for value in model.graph.outputs if value in jumping}


def _ahead_of_jumps(model: ir.Model) -> set[str]:
    """Where the loss to rounding can be measured: at the outputs, or ahead of a threshold or a ranking.

    A threshold counts only if it follows a GEMM, since a mask or an index is not rounded. The condition of an
    If does not count: it is a single value, and so is unlikely to tip.
    """
    rounded: set[ir.Value] = set()
    jumping: set[ir.Value] = set()
    ahead = set(model.graph.outputs)
    for node in model.graph:
        read = set(outer_inputs(node)).difference(node.inputs if node.op_type == "If" else ())
        inner = [each for each in with_subgraphs(node) if each.op_type != "If"]
        if node.op_type in SHAPE_READERS and not read & jumping:
            continue
        if read & rounded or any(each.op_type in GEMMS | INTEGER_GEMMS for each in inner):
            rounded.update(node.outputs)
            if read & jumping or any(_jumps(each) and any(map(is_float, each.inputs)) for each in inner):
                jumping.update(node.outputs)
                ahead.update(filter(is_float, read & rounded))
    return {value.name for value in ahead - jumping if value.name}


def _jumps(node: ir.Node) -> bool:
    to_integer = node.op_type in ("Cast", "MaxPool") and node.outputs[-1].dtype not in _FLOATS
    return to_integer or node.op_type in _JUMPING or bool(node.domain)
