from spaces_core.system.settings import ROUTES

REMOTE_ROUTES = [route for route in ROUTES if route != "local"]
