"""Follows, updates or verifies a vLLM server."""

from spaces.integrations._engines import command
from spaces.integrations.vllm import _calls

if __name__ == "__main__":
    command.main(_calls)
