"""Streaming rows from and to users' files, with every text kept as the user typed it."""

from prometheus_reward.tables.columns import Columns
from prometheus_reward.tables.records import Row
from prometheus_reward.tables.table import Table, open_table
from prometheus_reward.tables.writing import check_output, write_rows, write_table
