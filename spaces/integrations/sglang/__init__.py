"""Weight updates and the load format `tensor_spaces` for SGLang, which finds them by itself.

The functions drive an `sglang.Engine` or a server. Over HTTP, they need no SGLang in their own
process.
"""

from __future__ import annotations

import logging

from spaces.integrations._engines.calls import Calls
from spaces.integrations._engines.driver import NAME
from spaces.integrations.sglang.drivers import driver_for

__all__ = ["follow", "update", "verify"]

_calls = Calls(driver_for)
update, follow, verify = _calls.update, _calls.follow, _calls.verify


def _register() -> None:
    """Every process of every SGLang calls this, so it must not fail for one that is unsupported."""
    try:
        from spaces.integrations.sglang import plugin
    except ImportError as error:
        logging.getLogger("spaces").warning("SGLang will not have %r: %s", NAME, error)
    else:
        plugin.register()
