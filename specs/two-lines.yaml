# Each point lies on one of two lines, and the assignment is not observed.
# The data were drawn from 2 + 0.3 x (60%) and -1 + 1.4 x (40%).
title: A mixture of two lines
data:
  points: ../data/two-lines.csv
plates:
  line: [shallow, steep]
nodes:
  intercept:
    plate: line
    dist: normal(0, 10)
  slope:
    plate: line
    dist: normal(0, 5)
    ordered: line                     # so that `steep` always means the same line
  share:
    plate: line
    dist: dirichlet(1, over=line)
  source:                             # marginals.csv gives each point's probability of each line
    plate: points
    dist: categorical(share, over=line)
  y:
    dist: normal(intercept[source] + slope[source] * x, y_err)
    observed: y
