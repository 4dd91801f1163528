# Eight groups of 2 to 30 readings. With complete pooling,
# all groups share one mean.
title: Eight groups, complete pooling
data:
  readings: ../data/groups.csv
plates:
  groups: {levels: group}
nodes:
  overall: normal(0, 100)
  within: halfnormal(5)
  y:
    dist: normal(overall, within)
    observed: y
