"""Runs one fit per file or group. No module imports the samplers before the workers have started."""
