from importlib.util import find_spec
from multiprocessing import forkserver

import tests.ranks  # noqa: F401

if find_spec("deepspeed") is None:
    collect_ignore_glob = ["*"]
else:
    # The ranks are forked from a server, which then imports DeepSpeed once for all of them.
    forkserver._forkserver._preload_modules += ["tests.frameworks.deepspeed.jobs"]
