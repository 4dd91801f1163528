# No pooling: each night has its own outlier fraction, independent of the other nights.
# Compare outliers.yaml (complete pooling) and outliers-partial-pooling.yaml.
title: Outliers, with a separate fraction for each night
data:
  points: ../data/nights.csv          # columns night, x, y, y_err
plates:
  nights: {levels: night}             # the distinct values of that column
nodes:
  intercept: normal(0, 100)
  slope: normal(0, 10)
  width: lognormal(log(30), 1)
  fraction:
    plate: nights
    dist: beta(1, 4)
  bad:
    plate: points
    dist: bernoulli(fraction[night])  # each point looks up its own night
  y:
    dist: normal(intercept + slope * x, where(bad, hypot(y_err, width), y_err))
    observed: y
report:
  outliers: bad
