# Eight groups of 2 to 30 readings. With partial pooling,
# the groups' means come from one population, so small groups are shrunk towards its mean.
title: Eight groups, partial pooling
data:
  readings: ../data/groups.csv
plates:
  groups: {levels: group}
nodes:
  overall: normal(0, 100)
  between: halfnormal(5)
  mean_of:
    plate: groups
    dist: normal(overall, between)
  within: halfnormal(5)
  y:
    dist: normal(mean_of[group], within)
    observed: y
