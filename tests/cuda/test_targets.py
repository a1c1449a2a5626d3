"""Every kernel family compiles for every target, with no GPU, and uses that target's tensor cores."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import triton

from tensorkiln.backends.cuda import TARGETS, find_target, pipeline, targets
from tensorkiln.backends.cuda.codegen.kernel import KernelText
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.compile.compiler import compile_kernels
from tensorkiln.backends.cuda.kernels.families import candidates
from tensorkiln.backends.cuda.self_test.cases import CASES
from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.engine.errors import MissingDependencyError, OptionError
from tensorkiln.engine.progress import KilnWarning, silent
from tests.support.gpu import model_of, noise, plan_for, requantized, tasks

WEIGHTS = np.random.default_rng(0).integers(-127, 128, (64, 64, 3, 3), np.int8)
X = np.broadcast_to(np.float32(0), (8, 64, 56, 56))


def all_families(b, x, small):
    """INT8, FP16 and FP32 products, a pool, a reduction and a row kernel."""
    weights = b("DequantizeLinear", WEIGHTS, np.float32(0.01))
    y = b("Relu", b("Conv", requantized(b, x, 0.1, 7), weights, pads=[1] * 4))
    y = b("MaxPool", requantized(b, y, 0.1, 0, "uint8"), kernel_shape=[2, 2])
    y = b("GlobalAveragePool", b("Mish", b("Conv", y, noise(32, 64, 1, 1))))
    pinned = b.node("MatMul", [small, noise(16, 16)])
    pinned.metadata_props["tensorkiln.precision"] = "fp32"
    return y, b("Softmax", pinned.outputs[0])


def machine_code(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.cubin)
    return subprocess.run(
        [TOOLS / "nvdisasm", folder / "kernel.cubin"], capture_output=True, text=True
    ).stdout


# Each of these takes the same path through the compiler as a target that is always tested.
ALIKE = ("sm_72", "sm_103", "sm_110", "sm_121")
WITH_CUBINS = [
    pytest.param(name, marks=[pytest.mark.heavy] * (name in ALIKE)) for name in TARGETS if name != "ptx"
]
TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


def skip_if_ptxas_lacks(target):
    if targets.nearest_target(target) != target:
        pytest.skip("needs a newer Triton")


def small_convolution(target, **options):
    model = model_of(lambda b, x: b("Conv", x, noise(16, 16, 1, 1)), noise(1, 16, 8, 8))
    return plan_for(model, "fp16", target=target, **options)


def toolkit_of(kernel, folder):
    """As NVIDIA's own tool reads it."""
    (folder / "kernel.cubin").write_bytes(kernel.cubin)
    dump = subprocess.check_output([TOOLS / "cuobjdump", "-elf", folder / "kernel.cubin"], text=True)
    return int(re.search(r"(?:toolkit ?= ?|Tool ?Kit Version: |release )(1\d)", dump)[1])


@pytest.mark.heavy
@pytest.mark.parametrize("target", WITH_CUBINS)
def test_every_family_compiles(target, tmp_path):
    skip_if_ptxas_lacks(target)
    plan = plan_for(model_of(all_families, X, noise(4, 16)), "int8", target=target)
    assert plan.cuda_version == max(toolkit_of(kernel, tmp_path) for kernel in plan.kernels)
    assert {task.precision for task in tasks(plan) if task.macs} == {"int8", "fp16", "fp32"}
    assert {"elementwise", "reduce"} < {kernel.name for kernel in plan.kernels}
    for kernel in plan.kernels:
        assert kernel.cubin.startswith(b"\x7fELF")
        assert kernel.shared_bytes <= find_target(target).shared_bytes
        assert kernel.early_start == (find_target(target).arch >= 90)
    if find_target(target).native:
        (product,) = (kernel for kernel in plan.kernels if kernel.name.endswith("_int8"))
        assert re.search(r"\bIG?MMA\b", machine_code(product, tmp_path))


@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_120"])
def test_code_for_cuda_12_is_made_by_its_tools_alone(target, tmp_path):
    if nvrtc.find(12) is None:
        pytest.skip("needs the cuda12 extra")
    plan = small_convolution(target, cuda_version=12)
    assert {toolkit_of(kernel, tmp_path) for kernel in plan.kernels} == {plan.cuda_version} == {12}
    assert any(kernel.name.startswith("mma_sync") for kernel in plan.kernels) == (target != "sm_90")


@pytest.mark.parametrize(
    ("card", "cuda", "release", "target"),
    [
        ("sm_121", 13, "3.6.0", "sm_121"),
        ("sm_121", 13, "3.5.1", "ptx"),
        ("sm_110", 13, "3.10.0+git1", "sm_110"),
        ("sm_103", 12, "3.8.0", "ptx"),
        ("sm_140", 14, "3.8.0", "ptx"),
        ("sm_52", 12, "3.8.0", "sm_52"),
    ],
)
def test_a_card_that_the_tools_do_not_know_gets_ptx(monkeypatch, card, cuda, release, target):
    monkeypatch.setattr(targets, "triton_versions", lambda: [release])
    assert targets.nearest_target(card, cuda) == target


def test_a_target_that_needs_a_newer_triton_says_which(monkeypatch):
    monkeypatch.setattr(targets, "triton_versions", lambda: ["3.6.0"])
    with pytest.raises(MissingDependencyError, match=r"(?s)Triton 3\.7 or later, and 3\.6\.0.*--target ptx"):
        find_target("sm_110")


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16", "fp8"])
def test_hoppers_gemms_hold_none_of_the_paired_arithmetic_that_cuda_12_miscompiles(precision, tmp_path):
    (case,) = (each for each in CASES if (each.name, each.precision) == ("convolution", precision))
    if nvrtc.find(12) is None:
        pytest.skip("needs the cuda12 extra")
    target = find_target("sm_90", 12)
    steps = pipeline.steps_of(case.model(), case.precision, target)
    texts = {each.kernel.name: each.kernel for step in steps for each in candidates(step, target, {})}
    kernels = compile_kernels([text for text in texts.values() if text.language == "c++"], silent)
    assert len(kernels) == 2
    for code in (machine_code(kernel, tmp_path) for kernel in kernels.values()):
        assert "GMMA" in code and not re.search("VHMNMX|16x2", code)


def test_without_nvrtc_for_the_driver_the_loss_is_a_warning(monkeypatch):
    monkeypatch.setattr(nvrtc, "installed", lambda: [nvrtc.Nvrtc((13, 0), Path("unused"))])
    with pytest.warns(KilnWarning, match="sm_75 use no tensor cores.*`cuda12` extra"):
        assert small_convolution("sm_75", cuda_version=12).cuda_version == 12


@pytest.mark.parametrize(
    ("installed", "target", "version"),
    [([13, 12], "sm_86", 12), ([13], "sm_86", None), ([13], "sm_87", 12), ([13, 12], "sm_90", None)],
)
def test_ampere_keeps_to_cuda_12_where_it_can_and_an_orin_always(monkeypatch, installed, target, version):
    monkeypatch.setattr(nvrtc, "installed", lambda: [nvrtc.Nvrtc((v, 9), Path("unused")) for v in installed])
    assert nvrtc.default_cuda_version(target) == version


def test_a_plan_for_an_orin_loads_on_jetpack_6_by_default():
    if nvrtc.find(12) is None:
        pytest.skip("needs the cuda12 extra")
    plan = small_convolution("sm_87")
    assert plan.cuda_version == 12 and any(kernel.name.startswith("mma_sync") for kernel in plan.kernels)


def test_an_nvrtc_that_is_older_than_the_card_is_a_warning(monkeypatch):
    monkeypatch.setattr(nvrtc, "installed", lambda: [nvrtc.Nvrtc((12, 6, 85), Path("unused"))])
    assert "NVRTC before 12.8 has no sm_120" in nvrtc.missing_nvrtc(find_target("sm_120"))
    assert not nvrtc.missing_nvrtc(find_target("sm_89"))


def test_ptx_is_of_cuda_12_0_and_assembles_for_a_later_card(tmp_path):
    plan = small_convolution("ptx")
    assert (plan.target, plan.cuda_version) == ("ptx", 12)
    for kernel in plan.kernels:
        assert b".version 8.0\n.target sm_86\n" in kernel.cubin and kernel.cubin.endswith(b"\0")
        (tmp_path / "kernel.ptx").write_bytes(kernel.cubin[:-1])
        subprocess.run([TOOLS / "ptxas", "-arch=sm_120", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.heavy
def test_a_kernel_that_needs_too_much_tensor_memory_is_refused():
    text = """def k(p):
    at = p + tl.arange(0, 256)[:, None] * 512 + tl.arange(0, 512)[None, :]
    left = tl.load(p + tl.arange(0, 256)[:, None] * 32 + tl.arange(0, 32)[None, :])
    right = tl.load(p + tl.arange(0, 32)[:, None] * 512 + tl.arange(0, 512)[None, :])
    tl.store(at, tl.dot(left, right).to(tl.float16))
"""
    kernel = KernelText("k", text, ("*fp16",), 8, 1, 100)
    assert "1024 columns of tensor memory" in compile_kernels([kernel], silent)[kernel]


@pytest.mark.parametrize("target", WITH_CUBINS)
def test_scatters_with_a_reduction_compile(target):
    """Pascal's atomics have no memory order, so there every type is tried."""
    skip_if_ptxas_lacks(target)

    def scatters(b, x, places):
        y = x
        for op in ("add", "max", "min"):
            y = b("ScatterElements", y, places, x, reduction=op)
        return y

    for dtype in ["float32", "int32", "int64"] if target == "sm_61" else ["float32"]:
        plan = plan_for(model_of(scatters, noise(8, dtype=dtype), noise(8, dtype="int64")), target=target)
        assert len(plan.kernels) >= 4
        assert all(kernel.cubin.startswith(b"\x7fELF") for kernel in plan.kernels)


@pytest.mark.parametrize("helper", ["saturate(x.to(tl.float32))", "largest_int8(x, x + 1, x * 2)"])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_helpers_that_pack_four_elements_take_fewer(helper, size):
    text = f"def k(p):\n    at = p + tl.arange(0, {size})\n    x = tl.load(at)\n    tl.store(at, {helper})\n"
    kernel = KernelText("k", text, ("*i8",), 4, 1, 90)
    assert isinstance(compile_kernels([kernel], silent)[kernel], Kernel)


@pytest.mark.parametrize(
    ("target", "why"), [("sm_62", "CUDA is 10.2"), ("sm_52", "Maxwell"), ("sm90", "sm_90")]
)
def test_other_targets_are_refused_with_the_reason(target, why):
    with pytest.raises(OptionError, match=why):
        find_target(target)
