# Each point has its own weight g of being good. With one point to learn from, the posterior mean of g
# lies between 1/3 and 2/3: it is a score, and not the probability that outliers.yaml gives.
title: Outliers by a weight for each point
data:
  points: ../data/outliers.csv
nodes:
  intercept: normal(0, 100)
  slope: normal(0, 10)
  line: intercept + slope * x
  g:
    plate: points
    dist: uniform(0, 1)
  y:
    dist: mixture([g, 1 - g], [normal(line, y_err), normal(line, 50)])
    observed: y
report:
  outliers: 1 - g                     # flagged where E[g] < 0.5
