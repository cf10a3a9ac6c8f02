"""The check that every saved key of a module is taken by some rank."""

from spaces.checkpoint.load.plan import LoadPlan

check_all_taken = LoadPlan.check_all_taken
