"""What a pull from one layout into another will cost. Only `calibrate` needs torch or a space."""

from spaces.cost.calibration import calibrate
from spaces.cost.cluster import Cluster
from spaces.cost.estimator import Estimate, estimate
from spaces.cost.layout import Layout
from spaces.cost.traffic.totals import Cost, RankCost

__all__ = ["Cluster", "Cost", "Estimate", "Layout", "RankCost", "calibrate", "estimate"]
