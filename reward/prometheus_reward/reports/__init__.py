"""What all reports are made of: figures with intervals, plots, and a self-contained page."""

from prometheus_reward.reports import stats
from prometheus_reward.reports.pages import (
    WORST_FIRST,
    Finding,
    Level,
    ReportJob,
    refuse_to_replace,
    render,
    report_job,
    with_roles,
    write_page,
)
from prometheus_reward.reports.plots import BLUE, GREY, interval_plot, new_axes, svg_of
from prometheus_reward.reports.stats import Estimate, grouped
