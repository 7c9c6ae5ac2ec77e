"""Evaluate Jiang and Sun's theory of spike-and-slab priors, and check summary statistics."""

from .bracket import Bracket
from .concentration import achieved_bounds, draw_statistics, set_masses
from .conditions import check_prior
from .ld_check import check_ld, plot_ld
from .posterior_check import ContractionReport, contraction
from .report import Report, Row
from .restricted import mrev
from .sparse import mnev, msev, muev

__all__ = [
    "Bracket",
    "ContractionReport",
    "Report",
    "Row",
    "achieved_bounds",
    "check_ld",
    "check_prior",
    "contraction",
    "draw_statistics",
    "mnev",
    "mrev",
    "msev",
    "muev",
    "plot_ld",
    "set_masses",
]
