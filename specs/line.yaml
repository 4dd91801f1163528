# The simplest model. The data were drawn with intercept 1 and slope 0.5.
title: A straight line
data:
  points: ../data/line.csv            # its columns x, y and y_err can be used by name
nodes:
  intercept: normal(0, 10)
  slope: normal(0, 10)
  y:
    dist: normal(intercept + slope * x, y_err)
    observed: y
