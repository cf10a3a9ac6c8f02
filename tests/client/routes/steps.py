"""Makes the routes move bytes in shorter steps, so that a test can act between two."""

from unittest import mock

from spaces_client.routes import lowering


def steps_of_at_most(nbytes):
    """A patch under which no step that is made moves more than this."""

    def within(copies, limit):
        return copies.steps(limit.cost, (min(nbytes, limit.budget[0]), *limit.budget[1:]))

    return mock.patch.object(lowering, "_within", within)


def use_small_steps():
    """From now on, no step in this process moves more than 256 KiB."""
    steps_of_at_most(1 << 18).start()


def short_gpu_steps():
    """A mapped read into a GPU takes as many steps as one into the host, and not one a GiB."""
    return steps_of_at_most(lowering.STEP_BYTES)
