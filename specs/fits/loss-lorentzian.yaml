# The influence of a row tends to 0 as its residual grows.
title: A straight line under the Lorentzian loss
data:
  points: ../../data/spikes.csv
nodes:
  intercept: flat()
  slope: flat()
  line: intercept + slope * x
  y:
    dist: cauchy(line, y_err)
    observed: y
