# Kelly's (2007) regression: correlated errors in x and y, intrinsic scatter, a mixture of Gaussians for the
# true x, and upper limits. The data were drawn with alpha 0.5, beta 1.2 and scatter 0.5.
title: linmix
data:
  points: ../data/galaxies.csv
plates:
  component: 2
nodes:
  alpha: flat()
  beta: flat()
  scatter: halfnormal(2)
  centre: normal(0, 5)                # the population's hyperpriors
  spread: halfnormal(5)
  typical_width: lognormal(0, 1)
  weight: {plate: component, dist: "dirichlet(1, over=component)"}
  mu: {plate: component, dist: "normal(centre, spread)", ordered: component}
  width: {plate: component, dist: "lognormal(log(typical_width), 0.7)"}
  member: {plate: points, dist: "categorical(weight, over=component)"}
  xi: {plate: points, dist: "normal(mu[member], width[member])"}
  eta: {plate: points, dist: "normal(alpha + beta * xi, scatter)"}
  x:
    dist: normal(xi, x_err)
    observed: x
  y:                                  # given the error in x, so that y alone can be censored
    dist: normal(eta + xy_cov / x_err^2 * (x - xi), sqrt(y_err^2 - (xy_cov / x_err)^2))
    observed: y
    is_upper_limit: detected == 0
report:
  parameters: [alpha, beta, scatter, weight, mu, width]
