"""What all reports are made of: figures with intervals, plots, and a self-contained page."""

from prometheus_reward.reports import stats
from prometheus_reward.reports.pages import render, report_files
from prometheus_reward.reports.plots import BLUE, GREY, interval_plot, new_axes, svg_of
from prometheus_reward.reports.stats import Estimate

__all__ = ["BLUE", "GREY", "Estimate", "interval_plot", "new_axes", "render", "report_files", "stats", "svg_of"]
