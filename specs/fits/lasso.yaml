# Minimises sum(residual^2) / 2 + penalty * sum(abs(beta)). `make path` sweeps the penalty.
title: The lasso
data:
  samples: ../../data/predictors.csv
plates:
  predictor: {columns: x*}
nodes:
  penalty: 15
  intercept: flat()
  beta:
    plate: predictor
    dist: laplace(0, 1 / penalty)
  y:
    dist: normal(intercept + sum(beta * columns(predictor), predictor), 1)
    observed: y
