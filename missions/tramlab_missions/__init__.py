"""Workloads, their frozen references, and the built-in missions."""

from tramlab import hookimpl

from . import real, suites, synthetic
from .queries import CausalQuery
from .workload import Split, Workload

__all__ = ["CausalQuery", "Split", "Workload"]


@hookimpl
def tramlab_workloads() -> dict[str, type]:
    """Return the built-in workload classes, keyed by their names in missions and commands."""
    return {
        "stroke-ls": synthetic.StrokeLinear,
        "stroke-mixed": synthetic.StrokeMixed,
        "vaca-ci": synthetic.Vaca,
        "vaca-ci-50k": synthetic.VacaLarge,
        "vaca-ci-spline": synthetic.VacaSpline,
        "triangle-cs": synthetic.Triangle,
        "triangle-ordinal": synthetic.TriangleOrdinal,
        "carefl-ci": synthetic.Carefl,
        "wide-64": synthetic.Wide,
        "paper-triangle-linear": synthetic.PaperTriangleLinear,
        "paper-triangle-atan": synthetic.PaperTriangleAtan,
        "paper-triangle-sin": synthetic.PaperTriangleSin,
        "paper-triangle-mixed": synthetic.PaperTriangleMixed,
        "paper-vaca": synthetic.PaperVaca,
        "paper-carefl": synthetic.PaperCarefl,
        "anes96": real.Anes96,
        "randhie": real.Randhie,
        "randhie-mixed": real.RandhieMixed,
        **suites.WORKLOADS,
    }
