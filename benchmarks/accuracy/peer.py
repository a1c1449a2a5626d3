"""ONNX Runtime's static quantizer, with a scale for each channel of weights and asymmetric activations."""

import contextlib
import io
import logging

import onnx

from tensorkiln.runtime.cpu import onnx_runtime

SETTINGS = ("MinMax", "Percentile")


def prepare(model, path):
    """The quantizer's own preprocessing, at an opset that has per-channel scales."""
    onnx_runtime()
    from onnxruntime.quantization import quant_pre_process

    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, path)
    quant_pre_process(path, path, skip_symbolic_shape=True)


def quantize(source, target, batches, setting):
    from onnxruntime import quantization

    name = onnx.load(source).graph.input[0].name

    class Reader(quantization.CalibrationDataReader):
        """Hands the batches over a few at a time; otherwise a histogram method holds every activation."""

        def __len__(self):
            return len(batches)

        def set_range(self, start_index, end_index):
            self.pending = iter(batches[start_index:end_index])

        def get_next(self):
            return next(({name: batch} for batch in self.pending), None)

    reader = Reader()
    reader.set_range(0, len(batches))
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            source,
            target,
            reader,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[setting],
            extra_options={} if setting == "MinMax" else {"CalibStridedMinMax": 1},
        )


def runner(path):
    """Runs a model as written: exactly, even where the processor's u8 × s8 products would saturate."""
    options = onnx_runtime().SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = 3
    session = onnx_runtime().InferenceSession(path, options)
    name, outputs = session.get_inputs()[0].name, [entry.name for entry in session.get_outputs()]
    return lambda batch: dict(zip(outputs, session.run(None, {name: batch}), strict=True))
