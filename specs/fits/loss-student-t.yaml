# Between least squares (large nu) and the Lorentzian (nu = 1).
title: A straight line under the Student-t loss
data:
  points: ../../data/spikes.csv
nodes:
  intercept: flat()
  slope: flat()
  line: intercept + slope * x
  y:
    dist: student_t(4, line, y_err)
    observed: y
