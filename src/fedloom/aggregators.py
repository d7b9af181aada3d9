"""The built-in robust rules, to subclass."""

from fedloom.aggregation.reducers.geometric_median import GeometricMedian
from fedloom.aggregation.reducers.krum import Krum
from fedloom.aggregation.reducers.median import Median
from fedloom.aggregation.reducers.trimmed_mean import TrimmedMean

__all__ = ["GeometricMedian", "Krum", "Median", "TrimmedMean"]
