import os

from spaces_core.system import settings

# `make test-nixl` sets this, in a network namespace of its own: NIXL listens on every interface.
WITH_NIXL = bool(os.environ.get("TEST_NIXL"))
ROUTES = settings.ALL_ROUTES if WITH_NIXL else settings.ROUTES
REMOTE_ROUTES = [route for route in ROUTES if route != "local"]
