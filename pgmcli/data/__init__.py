"""Reads tables from files and inline values, and arrays from files."""

from pgmcli.data.load import read_table
from pgmcli.data.readers.arrays import ArrayFile, read_array
from pgmcli.data.table import DataTable

__all__ = ["ArrayFile", "DataTable", "read_array", "read_table"]
