"""Presentation of results: terminal output, figures, plate diagrams and the HTML report."""
