# Least absolute deviations: a row's influence is bounded, and the line passes through two rows exactly.
title: A straight line under the L1 loss
data:
  points: ../../data/spikes.csv
nodes:
  intercept: flat()
  slope: flat()
  line: intercept + slope * x
  y:
    dist: laplace(line, y_err)
    observed: y
