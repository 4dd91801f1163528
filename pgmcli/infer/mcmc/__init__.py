"""The sampling loop, HMC transition and proposal mixture that the samplers share."""
