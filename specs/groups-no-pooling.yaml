# Eight groups of 2 to 30 readings. With no pooling,
# each group's mean is inferred from its own readings alone.
title: Eight groups, no pooling
data:
  readings: ../data/groups.csv
plates:
  groups: {levels: group}
nodes:
  mean_of:
    plate: groups
    dist: normal(0, 100)
  within: halfnormal(5)
  y:
    dist: normal(mean_of[group], within)
    observed: y
