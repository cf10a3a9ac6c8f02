"""Fuzzes the parsers of model files with atheris, which has to be installed first.

python -m tests.sources.fuzz_files -max_total_time=600
"""

import sys
import tempfile
from pathlib import Path

import atheris

_PARSING = ["stored", "files", "folder", "safetensors", "torch_save", "quantized", "pickles"]

with atheris.instrument_imports(include=[f"spaces.sources.{name}" for name in _PARSING]):
    import spaces.checkpoint.loading  # noqa: F401
    from tests.sources.mutations import PARSERS, loads


def main():
    """The first byte of an input chooses the parser."""
    parsers = list(PARSERS)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for at, (valid, _) in enumerate(PARSERS.values()):
            (corpus / str(at)).write_bytes(bytes([at]) + valid)

        def run(data):
            if data:
                loads(parsers[data[0] % len(parsers)], data[1:], Path(scratch))

        atheris.Setup([*sys.argv, "-timeout=60", "-rss_limit_mb=2560", str(corpus)], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
