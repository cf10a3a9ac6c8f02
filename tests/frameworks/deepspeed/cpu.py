"""Runs DeepSpeed without a GPU. Import this before DeepSpeed."""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import deepspeed

# DeepSpeed would compile an all-reduce through shared memory. gloo's does the same work.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.logger.setLevel(logging.ERROR)
# DeepSpeed allows float16 only on a CPU that has instructions for it. torch computes it on any.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
