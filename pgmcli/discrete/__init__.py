"""Implements exact inference on discrete factor tables, independently of specs and expressions."""
