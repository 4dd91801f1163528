# Heavy tails in place of a second component: the same data as outliers.yaml, with no `bad` node.
title: A straight line with Student-t errors
data:
  points: ../data/outliers.csv
nodes:
  intercept: normal(0, 100)
  slope: normal(0, 10)
  nu:
    dist: gamma(2, 0.1)
    label: $\nu$
  line: intercept + slope * x
  y:
    dist: student_t(nu, line, y_err)
    observed: y
report:
  outliers: abs(y - line) > 3 * y_err   # any expression on the rows; its posterior mean is the score
