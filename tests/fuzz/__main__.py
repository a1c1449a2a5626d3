"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET SECONDS [FOLDER]`, after `pip install atheris`.

FOLDER keeps the corpus from run to run, and receives any input that crashes, hangs or takes too much memory.
"""

import functools
import resource
import sys
import tempfile
from pathlib import Path

import atheris

MEMORY_MIB = 4096
SECONDS_FOR_ONE_INPUT = 60

with atheris.instrument_imports(include=["tensorkiln"]):
    from tests.fuzz.targets import TARGETS

name, seconds, *kept = sys.argv[1:]
folder = Path(kept[0] if kept else tempfile.mkdtemp(prefix="fuzz-")) / name
(corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
for index, sample in enumerate(TARGETS[name].samples()):
    (corpus / f"sample-{index}").write_bytes(sample)

resource.setrlimit(resource.RLIMIT_AS, (MEMORY_MIB << 20, MEMORY_MIB << 20))
limits = [f"-max_total_time={seconds}", f"-timeout={SECONDS_FOR_ONE_INPUT}", f"-rss_limit_mb={MEMORY_MIB}"]
arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", "-max_len=4096", *limits]
atheris.Setup(arguments, functools.partial(TARGETS[name], folder=folder))
atheris.Fuzz()
