"""The weight transfer backend and the load format `tensor_spaces`, which vLLM finds by itself.

The functions drive a `vllm.LLM` or a server. Over HTTP, they need no vLLM in their own process.
"""

from __future__ import annotations

import logging

from spaces.integrations._engines.calls import Calls
from spaces.integrations._engines.driver import NAME
from spaces.integrations.vllm.drivers import driver_for

__all__ = ["follow", "update", "verify"]

_calls = Calls(driver_for)
update, follow, verify = _calls.update, _calls.follow, _calls.verify


def _register() -> None:
    """Every process of every vLLM calls this, so it must not fail for one that is unsupported."""
    try:
        from spaces.integrations.vllm import backend
    except ImportError as error:
        logging.getLogger("spaces").warning("vLLM will not have %r: %s", NAME, error)
    else:
        backend.register()
