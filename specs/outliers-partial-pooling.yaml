# Partial pooling: the nights' outlier fractions come from one population, which is also inferred.
# A night with few points is shrunk towards the population mean.
title: Outliers, with related fractions for the nights
data:
  points: ../data/nights.csv          # columns night, x, y, y_err
plates:
  nights: {levels: night}
nodes:
  intercept: normal(0, 100)
  slope: normal(0, 10)
  width: lognormal(log(30), 1)
  typical: beta(2, 8)
  alikeness: gamma(4, 0.4)            # the concentration: large if the nights are similar
  fraction:
    plate: nights
    dist: beta(1 + typical * alikeness, 1 + (1 - typical) * alikeness)
  bad:
    plate: points
    dist: bernoulli(fraction[night])
  y:
    dist: normal(intercept + slope * x, where(bad, hypot(y_err, width), y_err))
    observed: y
report:
  outliers: bad
