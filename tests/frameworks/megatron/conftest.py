from importlib.util import find_spec
from multiprocessing import forkserver

import tests.ranks  # noqa: F401

if find_spec("megatron") is None:
    collect_ignore_glob = ["*"]
else:
    # The ranks are forked from a server, which then imports these once for all of them.
    forkserver._forkserver._preload_modules += [
        "transformers.models.llama.modeling_llama",
        "tests.frameworks.megatron.runs",
    ]
