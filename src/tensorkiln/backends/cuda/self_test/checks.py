"""Checks each case twice: tactic by tactic against the kernel IR's interpreter, and whole against the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tensorkiln.backends.cpu import compile_model
from tensorkiln.backends.cuda import pipeline
from tensorkiln.backends.cuda.autotune.selection import unusable
from tensorkiln.backends.cuda.autotune.tuner import Autotuner
from tensorkiln.backends.cuda.autotune.workload import workload_for
from tensorkiln.backends.cuda.codegen.kernel import Candidate, KernelText
from tensorkiln.backends.cuda.compile import compiler
from tensorkiln.backends.cuda.ir.steps import Step
from tensorkiln.backends.cuda.kernels.families import candidates
from tensorkiln.backends.cuda.kernels.vision import compile_for
from tensorkiln.backends.cuda.self_test import vision
from tensorkiln.backends.cuda.self_test.cases import CASES, Case
from tensorkiln.backends.cuda.targets import Target, find_target, nearest_target
from tensorkiln.engine.cuda_plan import CudaPlan, Kernel
from tensorkiln.engine.dtypes import PRECISIONS
from tensorkiln.engine.errors import KilnError
from tensorkiln.engine.progress import Progress
from tensorkiln.engine.weights import TensorStore
from tensorkiln.graph.precision import simulate
from tensorkiln.options import BuildOptions
from tensorkiln.runtime.cuda import CudaExecutor, Device

WHOLE = "whole plan"
# The most error of a whole plan, as a share of the output's root mean square. Roundings can tip either way.
_TOLERANCES = {"fp32": 1e-4, "fp16": 4e-3, "bf16": 1e-2, "int8": 1e-2, "fp8": 2e-2}


@dataclass(frozen=True)
class Result:
    case: str
    precision: str
    kernel: str  # its name and tactic, or `WHOLE`
    status: Literal["ok", "failed", "skipped"]
    detail: str = ""


def check_kernels(gpu: Device, progress: Progress, cases: Sequence[Case] = CASES) -> list[Result]:
    """A tactic runs in a worker, so its fault costs one result. A case with a bad tactic is not run whole."""
    target = _target_of(gpu)
    cases = [case for case in cases if target.has(PRECISIONS[case.precision])]
    progress("Generating kernels", 0, None)
    trials = [
        (case, step, _samples(step, target))
        for case in cases
        for step in pipeline.steps_of(case.model(), case.precision, target)
    ]
    kernels = compiler.compile_kernels((each.kernel for *_, tried in trials for each in tried), progress)
    results: dict[Case, list[Result]] = {case: [] for case in cases}
    with contextlib.closing(Autotuner(gpu.index)) as tuner:
        for done, (case, step, tried) in enumerate(trials, 1):
            progress(f"Checking tactics: {case.name}", done, len(trials))
            results[case] += _check_tactics(case, step, tried, kernels, target, tuner)
    for done, (case, found) in enumerate(results.items(), 1):
        progress(f"Checking plans: {case.name}", done, len(cases))
        if any(result.status == "failed" for result in found):
            found.append(Result(case.name, case.precision, WHOLE, "skipped", "a tactic failed"))
        else:
            problem = _whole_plan_problem(case, gpu, target)
            found.append(Result(case.name, case.precision, WHOLE, "failed" if problem else "ok", problem))
    return [result for found in results.values() for result in found]


def check_predict(gpu: Device, progress: Progress) -> list[Result]:
    """The kernels before and after the network."""
    progress("Checking the kernels of predict", 0, None)
    target = _target_of(gpu)
    if not (kernels := compile_for(target, target.cuda_version)):
        return [Result("predict", "fp32", "all", "skipped", f"no NVRTC is installed for {target.name}")]
    plan = CudaPlan(target.name, (), (), (), (), {}, vision=kernels)
    return [
        Result("predict", "fp32", names, "failed" if problem else "ok", problem)
        for names, problem in vision.problems(plan, gpu)
    ]


def _target_of(gpu: Device) -> Target:
    target = find_target(nearest_target(gpu.target, gpu.cuda_version), gpu.cuda_version)
    return replace(target, processors=gpu.multiprocessors)


def _samples(step: Step, target: Target) -> list[Candidate]:
    """The best-ranked tactic of each kernel and variant, such as halo tiles, and the one with most warps."""
    offered = list(candidates(step, target, {}))
    kinds: dict[tuple[str, ...], Candidate] = {}
    for candidate in offered:
        words = (word for word in candidate.tactic.split() if word.isalpha())
        kinds.setdefault((candidate.kernel.name, *words), candidate)
    widest = max(offered, key=lambda candidate: candidate.kernel.warps)
    return list({each.tactic: each for each in (*kinds.values(), widest)}.values())


def _check_tactics(
    case: Case,
    step: Step,
    tried: Sequence[Candidate],
    kernels: Mapping[KernelText, Kernel | str],
    target: Target,
    tuner: Autotuner,
) -> Iterator[Result]:
    """One that a build would pass over is skipped."""
    compiled = [(each, kernels[each.kernel]) for each in tried]
    usable = [(each, k) for each, k in compiled if isinstance(k, Kernel) and not unusable(k, target)]
    workload = workload_for(step, {})
    times, failures = (tuner.try_tactics(workload, usable) if workload else None) or ({}, {})
    for candidate, kernel in compiled:
        names = case.name, case.precision, f"{candidate.kernel.name}: {candidate.tactic}"
        if candidate.tactic in times:
            yield Result(*names, "ok")
        elif candidate.tactic in failures:
            yield Result(*names, "failed", failures[candidate.tactic])
        else:
            yield Result(*names, "skipped", unusable(kernel, target) or f"only the {WHOLE} checks it")


def _whole_plan_problem(case: Case, gpu: Device, target: Target) -> str:
    options = BuildOptions(precision=case.precision, strict=True, cuda_version=target.cuda_version)
    store, feeds = TensorStore(), case.feeds()
    expected = compile_model(simulate(case.model(), case.precision), integers=False)(feeds)["y"]
    try:
        plan = pipeline.compile_plan(case.model(), store, target.name, options)
        with contextlib.closing(CudaExecutor(plan, store, gpu)) as executor:
            found = executor.run(feeds)["y"]
    except KilnError as error:
        return error.message
    if found.shape != expected.shape:
        return f"its output has the shape {found.shape}, and not {expected.shape}"
    share = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    allowed = _TOLERANCES[case.precision] if expected.dtype.kind == "f" else 0
    return "" if share <= allowed else f"its output differs from the CPU's by {share:.2%} of its size"
