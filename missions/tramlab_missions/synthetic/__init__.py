"""Simulated workloads, whose true distribution is known and which can be sampled repeatedly."""

from .paper import (
    PaperCarefl,
    PaperTriangleAtan,
    PaperTriangleLinear,
    PaperTriangleMixed,
    PaperTriangleSin,
    PaperVaca,
)
from .published import Carefl, Triangle, TriangleOrdinal, Vaca, VacaLarge, VacaSpline
from .stroke import StrokeLinear, StrokeMixed
from .wide import Wide

__all__ = [
    "Carefl",
    "PaperCarefl",
    "PaperTriangleAtan",
    "PaperTriangleLinear",
    "PaperTriangleMixed",
    "PaperTriangleSin",
    "PaperVaca",
    "StrokeLinear",
    "StrokeMixed",
    "Triangle",
    "TriangleOrdinal",
    "Vaca",
    "VacaLarge",
    "VacaSpline",
    "Wide",
]
