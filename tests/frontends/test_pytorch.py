import numpy as np
import pytest

import tensorkiln as tk
from tests.support.graphs import noise, relative_error

pytestmark = pytest.mark.heavy
torch = pytest.importorskip("torch")
nn = torch.nn


def small():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )
    module[1].running_mean.normal_(0, 0.1)
    return module


def result(module, *arrays):
    with torch.no_grad():
        return module.eval()(*map(torch.from_numpy, arrays))


class Nested(nn.Module):
    def forward(self, image, extras, gain=1.0):
        return {"sum": image + extras["offset"] * gain, "parts": [image[:, :1], (image.argmax(1), None)]}


def test_a_module_in_training_mode_is_built_for_inference_and_left_as_it_was():
    module, x = small(), noise(5, 3, 8, 8)
    engine = tk.build(module, example_inputs=torch.zeros(1, 3, 8, 8), device="cpu")
    assert all(part.training for part in module.modules())
    assert module[1].num_batches_tracked == 0
    assert [(spec.name, spec.shape) for spec in (*engine.inputs, *engine.outputs)] == [
        ("input", ("batch", 3, 8, 8)),
        ("output", ("batch", 4)),
    ]
    wanted = result(module, x).numpy()
    module[6].weight.data.zero_()
    assert relative_error(engine.run(x)["output"], wanted) < 1e-5


def test_nested_arguments_and_results_are_named_by_their_place():
    x, offset = noise(2, 3), noise(2, 3, seed=1)
    engine = tk.build(Nested(), example_inputs=(x, {"offset": offset}, 2.0), device="cpu")
    outputs = engine.run({"image": x[:1], "extras.offset": offset[:1]})
    assert list(outputs) == ["sum", "parts_0", "parts_1_0"]
    np.testing.assert_allclose(outputs["sum"], (x + 2 * offset)[:1])
    assert outputs["parts_1_0"].tolist() == [x[0].argmax()]


def test_shapes_alone_with_a_free_height_and_width():
    module, span = small(), ((1, 3, 4, 4), (1, 3, 8, 8), (4, 3, 32, 32))
    engine = tk.build(module, shapes={"input": span}, device="cpu")
    for x in (noise(1, 3, 5, 20), noise(3, 3, 17, 4)):
        assert relative_error(engine.run(x)["output"], result(module, x).numpy()) < 1e-5


@pytest.mark.parametrize("form", ["generator", "loader"])
def test_calibration_data_serves_as_the_example_and_loses_no_batch(form):
    x = noise(24, 3, 8, 8)
    loader = torch.utils.data.DataLoader(list(zip(x, range(24), strict=True)), batch_size=4)
    engine = tk.build(small(), calibration=loader if form == "loader" else iter(np.split(x, 6)), device="cpu")
    assert (engine.precision, engine.report["calibration"]["samples"]) == ("int8", 24)
    assert relative_error(engine.run(x)["output"], result(small(), x).numpy()) < 0.03


def test_a_saved_program_keeps_its_dynamic_shapes_and_names(tmp_path):
    example = (torch.zeros(2, 3), {"offset": torch.zeros(2, 3)})
    batch = {0: torch.export.Dim("batch")}
    torch.export.save(
        torch.export.export(Nested(), example, dynamic_shapes=(batch, {"offset": batch})), tmp_path / "m.pt2"
    )
    engine, x = tk.build((tmp_path / "m.pt2").rename(tmp_path / "model"), device="cpu"), noise(5, 3)
    outputs = engine.run({spec.name: x for spec in engine.inputs})
    assert list(outputs) == ["sum", "parts_0", "parts_1_0"]
    np.testing.assert_allclose(outputs["sum"], 2 * x)


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return -x


class Conditional(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, (x,))


def test_a_branch_on_the_data_is_refused_and_both_remedies_work():
    with pytest.raises(tk.ModelError, match=r"depends on its data(.|\n)*torch\.cond"):
        tk.build(Branching(), example_inputs=torch.ones(1, 2))
    for module in (Conditional(), torch.jit.script(Branching())):
        engine = tk.build(module, example_inputs=torch.ones(1, 2), device="cpu")
        assert [engine.run(np.float32([[k, k]]))["output"].tolist() for k in (3, -3)] == [[[6, 6]], [[3, 3]]]


def test_a_module_that_takes_one_batch_size_gets_that():
    class Single(nn.Module):
        def forward(self, x):
            return x.view(1, 6) + 1

    assert tk.build(Single(), example_inputs=torch.ones(1, 2, 3), device="cpu").inputs[0].shape == (1, 2, 3)


def test_refusals(tmp_path):
    torch.save(small().state_dict(), tmp_path / "m.pth")
    for model, options, message in (
        (tmp_path / "m.pth", {}, "pickled PyTorch checkpoint"),
        (small().state_dict(), {}, "state dict"),
        (small(), {}, "does not tell the shapes"),
        (
            small(),
            {"example_inputs": torch.ones(1, 4, 8, 8)},
            r"fails on the example \(input torch.float32 \[1, 4, 8, 8\]\)",
        ),
    ):
        with pytest.raises(tk.KilnError, match=message):
            tk.build(model, **options)


def test_torch_compile_runs_engines_and_follows_the_weights(monkeypatch):
    from tensorkiln.builder import dynamo

    builds = []
    monkeypatch.setattr(
        dynamo, "build", lambda *args, **options: builds.append(1) or tk.build(*args, **options)
    )
    backend = "tensorkiln" if "tensorkiln" in torch.compiler.list_backends() else dynamo.compile_graph
    module = small().eval()
    compiled = torch.compile(module, backend=backend)
    for batch, change, count in ((2, 0, 1), (2, 0, 1), (2, 1, 2), (3, 0, 3)):
        x = noise(batch, 3, 8, 8)
        with torch.no_grad():
            if change:
                module[1].running_mean += change
            assert relative_error(compiled(torch.from_numpy(x)).numpy(), result(module, x).numpy()) < 1e-5
        assert len(builds) == count
