"""Runs a rank's script, and exits as `prometheus-train` does: run_worker.py SCRIPT ARGUMENT..."""

import runpy
import sys

from prometheus_train.cli import exit_cleanly

del sys.argv[0]
with exit_cleanly():
    runpy.run_path(sys.argv[0], run_name="__main__")
