# Least squares: every row has full weight, so four outliers bias the line.
title: A straight line under the L2 loss
data:
  points: ../../data/spikes.csv
nodes:
  intercept: flat()
  slope: flat()
  line: intercept + slope * x
  y:
    dist: normal(line, y_err)
    observed: y
