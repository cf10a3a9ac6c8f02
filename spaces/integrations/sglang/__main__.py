"""Follows, updates or verifies an SGLang server."""

from spaces.integrations._engines import command
from spaces.integrations.sglang import _calls

if __name__ == "__main__":
    command.main(_calls)
