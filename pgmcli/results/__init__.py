"""Writes and reads results directories."""

from pgmcli.results.directory import ResultsDirectory
from pgmcli.results.run_json import build_run_json
from pgmcli.results.tables import FILE_NAMES, write_tables

__all__ = ["FILE_NAMES", "ResultsDirectory", "build_run_json", "write_tables"]
