"""Tests that run on a real GPU and on the simulated one, and marks for those in other folders."""

import pytest

needs_gpu = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
