"""Builds a trained encoder from its name in FP16 and BF16, with no data, and gives its SNR against FP32.

    python -m benchmarks.half_precision google-t5/t5-small [--device simulator]

A text model gets 40 sentences of Python's reference manual. A speech model gets two made-up sounds: a
buzz whose pitch and loudness wander as a voice's do, over faint noise.
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import tensorkiln as tk
from benchmarks.hub import sentences

RATE, SECONDS = 16000, 20


def sound(seed: int) -> np.ndarray:
    random, time = np.random.default_rng(seed), np.arange(RATE * SECONDS) / RATE

    def wandering(low: float, high: float) -> np.ndarray:
        return np.interp(time, np.linspace(0, SECONDS, 5 * SECONDS), random.uniform(low, high, 5 * SECONDS))

    phase = 2 * np.pi * np.cumsum(wandering(90, 260)) / RATE
    buzz = sum(np.sin(harmonic * phase) * wandering(0, 1 / harmonic) for harmonic in range(1, 25))
    return 0.2 * buzz * wandering(-0.5, 1).clip(0) + random.normal(0, 0.002, time.size)


def inputs_for(name: str, engine: tk.Engine) -> Any:
    if engine.inputs[0].name == "input_ids":
        return sentences()[:40]
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained(name)
    return extract([sound(0), sound(1)], sampling_rate=RATE, return_tensors="np")[engine.inputs[0].name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with tk.build(f"hf://{options.name}", device="cpu") as engine:
        inputs, output = inputs_for(options.name, engine), engine.outputs[0].name
        wanted = engine.run(inputs)[output].astype(np.float64)
    for precision in ("fp16", "bf16"):
        with tk.build(f"hf://{options.name}", precision=precision, device=options.device) as engine:
            found = engine.run(inputs)[output]
        snr = 10 * np.log10(np.square(wanted).sum() / np.square(found - wanted).sum())
        print(f"{precision}: {snr:.1f} dB, {'finite' if np.isfinite(found).all() else 'not finite'}")


if __name__ == "__main__":
    main()
