"""Makes the routes move bytes in shorter steps, so that a test can act between two."""

from unittest import mock

from spaces_client.routes import direct_steps
from spaces_client.routes.mapped import steps as mapped_steps
from spaces_client.routes.network import scatter
from spaces_client.routes.nixl import route as nixl


def use_small_steps():
    """From now on, no step in this process moves more than 256 KiB."""
    for module in (scatter, direct_steps, mapped_steps):
        module.STEP_BYTES = 1 << 18
    mapped_steps.JOB_BYTES = nixl.BUFFER_BYTES = 1 << 18


def short_gpu_steps():
    """A mapped read into a GPU takes as many steps as one into the host, and not one a GiB."""
    return mock.patch.object(mapped_steps, "JOB_BYTES", mapped_steps.STEP_BYTES)
