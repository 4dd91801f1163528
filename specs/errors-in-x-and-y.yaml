# Both coordinates are measured with error. The data were drawn with intercept 1, slope 2 and scatter 0.8.
title: A line with errors in x and y
data:
  points: ../data/errors-in-x-and-y.csv
nodes:
  intercept: normal(0, 10)
  slope: normal(0, 10)
  scatter: halfnormal(2)
  x_mean: normal(0, 10)
  x_spread: halfnormal(5)
  x_true:
    plate: points
    dist: normal(x_mean, x_spread)    # a flat prior here would bias the slope towards zero
  y_true:
    plate: points
    dist: normal(intercept + slope * x_true, scatter)
  x:
    dist: normal(x_true, x_err)
    observed: x
  y:
    dist: normal(y_true, y_err)
    observed: y
