"""The checks behind `doctor --self-test`. They must pass on right kernels, and name a wrong one."""

import dataclasses
from unittest import mock

import pytest

from tensorkiln.backends.cuda import find_target, pipeline
from tensorkiln.backends.cuda.compile import compiler, nvrtc
from tensorkiln.backends.cuda.kernels import families, vision
from tensorkiln.backends.cuda.self_test import checks
from tensorkiln.backends.cuda.self_test.cases import CASES
from tensorkiln.engine.progress import silent
from tensorkiln.runtime.cuda import find_device
from tests.support.interpreter import as_text, interpreted_gpu
from tests.support.native_on_host import native_on_host
from tests.support.tuning import untimed_tuner


def results_for(*names):
    with untimed_tuner():
        return checks.check_kernels(find_device(0), silent, [case for case in CASES if case.name in names])


def miscompiled(right, wrong):
    def compile_kernels(texts, progress):
        changed = {text: dataclasses.replace(text, text=text.text.replace(right, wrong)) for text in texts}
        kernels = as_text(changed.values(), progress)
        return {text: kernels[other] for text, other in changed.items()}

    return mock.patch.object(compiler, "compile_kernels", compile_kernels)


def test_the_cases_use_every_family():
    target = find_target("sm_90")
    steps = [step for case in CASES for step in pipeline.steps_of(case.model(), case.precision, target)]
    assert set(map(type, steps)) == set(families._FAMILIES)


def test_a_wrong_tactic_is_named_and_the_other_cases_still_run(interpreter):
    with miscompiled("erf(", "tanh("):
        results = results_for("layer norm and softmax", "atomic scatter")
    assert {result.case for result in results if result.status == "failed"} == {"layer norm and softmax"}
    assert results[0].kernel.startswith("elementwise: ") and results[0].detail
    assert [result.status for result in results if result.kernel == checks.WHOLE] == ["skipped", "ok"]


@pytest.mark.heavy
def test_a_kernel_that_the_interpreter_lacks_is_checked_in_its_plan(interpreter):
    with miscompiled("> limit", "> 2 * limit"):
        *_, whole = results_for("non-maximum suppression")
    assert (whole.kernel, whole.status) == (checks.WHOLE, "failed")


@pytest.mark.heavy
def test_every_case_passes_with_the_tactics_for_sm_86():
    with interpreted_gpu(target="sm_86"):
        assert_passed(results_for(*(case.name for case in CASES)))


@pytest.mark.heavy
@pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")
@pytest.mark.parametrize(
    ("target", "kernels"),
    [("sm_90", ["sm90_persistent", "sm90_split_k"]), ("sm_75", ["mma_sync"]), ("sm_86", ["mma_sync"])],
)
def test_the_cxx_kernels_are_checked(target, kernels):
    cases = [case for case in CASES if (case.name, case.precision) == ("convolution", "int8")]
    with native_on_host(target), untimed_tuner():
        assert_passed(results := checks.check_kernels(find_device(0), silent, cases))
    passed = {result.kernel.partition(":")[0] for result in results if result.status == "ok"}
    assert passed >= {f"{kernel}_int8" for kernel in kernels}


@pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")
def test_the_kernels_of_predict_are_checked(gpu):
    results = checks.check_predict(find_device(0), silent)
    assert {result.status for result in results} == {"ok"}
    assert all(any(name in result.kernel for result in results) for name in vision._THREADS)


@pytest.mark.heavy
@pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")
def test_a_wrong_kernel_of_predict_is_named(interpreter):
    with miscompiled(": job.grey", ": 0"):
        failed = [each.kernel for each in checks.check_predict(find_device(0), silent) if each.detail]
    assert failed == ["resample: opencv", "resample: bilinear"]


@pytest.mark.gpu
def test_every_case_passes_on_the_gpu():
    assert_passed(checks.check_kernels(find_device(0), silent))


def assert_passed(results):
    assert not [result for result in results if result.status == "failed"]
    assert {result.status for result in results if result.kernel == checks.WHOLE} == {"ok"}
