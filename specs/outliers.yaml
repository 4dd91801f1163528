# Complete pooling: every point has the same probability of being an outlier.
# The data were drawn with intercept 30 and slope 0.5; rows 4, 12, 20 and 27 were then moved.
title: A straight line with outliers
data:
  points: ../data/outliers.csv        # columns x, y, y_err
nodes:
  intercept: normal(0, 100)
  slope: normal(0, 10)
  fraction: beta(1, 4)
  width: lognormal(log(30), 1)
  bad:                                # a binary indicator for each point, which pgm sums out
    plate: points
    dist: bernoulli(fraction)
  y:
    dist: normal(intercept + slope * x, where(bad, width, y_err))
    observed: y
report:
  outliers: bad
