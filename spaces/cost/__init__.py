"""Estimates what a pull from one layout into another costs. Only `calibrate` needs torch."""

from spaces.cost.calibration import calibrate
from spaces.cost.cluster import Cluster
from spaces.cost.estimator import Estimate, estimate
from spaces.cost.layout import Layout
from spaces.cost.traffic.totals import Cost, RankCost

__all__ = ["Cluster", "Cost", "Estimate", "Layout", "RankCost", "calibrate", "estimate"]
