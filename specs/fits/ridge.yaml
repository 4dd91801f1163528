# Minimises sum(residual^2) / 2 + penalty * sum(beta^2) / 2: every coefficient shrinks, and none vanishes.
title: Ridge regression
data:
  samples: ../../data/predictors.csv
plates:
  predictor: {columns: x*}
nodes:
  penalty: 15
  intercept: flat()
  beta:
    plate: predictor
    dist: normal(0, 1 / sqrt(penalty))
  y:
    dist: normal(intercept + sum(beta * columns(predictor), predictor), 1)
    observed: y
