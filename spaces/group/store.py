"""The earlier names of what `agreement.py` has."""

from spaces.group.agreement import Agreement as GroupCall
from spaces.group.agreement import GroupSpec as Group
from spaces.group.agreement import in_group

__all__ = ["Group", "GroupCall", "in_group"]
