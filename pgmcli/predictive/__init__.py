"""Prior and posterior predictive simulation, and simulation-based calibration."""
