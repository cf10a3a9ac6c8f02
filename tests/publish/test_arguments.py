"""A bad argument gives a SpacesError that is also the built-in error that one would expect."""

import pytest
import torch

from spaces import Spaces, SpacesError


def step_numbered(space, version):
    space.track(optimizer := torch.optim.SGD([torch.zeros(1)]), version=version)
    optimizer.step()


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda space: Spaces(timeout=-1), ValueError),
        (lambda space: Spaces(timeout="long"), ValueError),
        (lambda space: Spaces(port="80"), TypeError),
        (lambda space: space.pull({}, timeout=float("nan")), ValueError),
        (lambda space: space.update(1.5), TypeError),
        (lambda space: space.unregister(["x"]), TypeError),
        (lambda space: space.register_state_dict({}, ["x"]), TypeError),
        (lambda space: step_numbered(space, 3), TypeError),
        (lambda space: step_numbered(space, lambda: 0.5), TypeError),
        (lambda space: step_numbered(space, lambda: 0), RuntimeError),
    ],
)
def test_the_error_has_both_types_and_the_space_goes_on(space, call, kind):
    with pytest.raises(SpacesError) as caught:
        call(space)
    assert isinstance(caught.value, kind)
    with space.update():
        pass
    assert space.version == 1
