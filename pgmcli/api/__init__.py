"""Implements each command in one module. The command line is a thin layer over this package."""
