"""Generation of report.html."""
