# `pgm fit --marginalise beta` maximises the evidence times the precisions' priors.
# `pgm run` gives their posterior.
title: Ridge regression that learns its penalty
data:
  samples: ../../data/predictors.csv
plates:
  predictor: {columns: x*}
nodes:
  prior_precision: gamma(1, 0.1)
  noise_precision: gamma(1, 0.1)
  penalty: prior_precision / noise_precision
  intercept: flat()
  beta:
    plate: predictor
    dist: normal(0, 1 / sqrt(prior_precision))
  y:
    dist: normal(intercept + sum(beta * columns(predictor), predictor), 1 / sqrt(noise_precision))
    observed: y
