"""The gradient estimators, one module each, and the names by which `estimator=` takes them."""

from scg.estimators.base import Estimator
from scg.estimators.disarm import DisARM
from scg.estimators.enumeration import Enumerate
from scg.estimators.measure_valued import MeasureValued
from scg.estimators.pathwise import Pathwise
from scg.estimators.rebar import Rebar
from scg.estimators.score import Score

ESTIMATORS: dict[str, Estimator] = {
    cls.name: cls() for cls in (Score, Pathwise, Enumerate, MeasureValued, DisARM, Rebar)
}
