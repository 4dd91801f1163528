// The true abscissae are integrated out.
data {
  int N;
  vector[N] x, y, sigma_x, sigma_y, rho_xy;
}
transformed data {
  vector[N] xx = square(sigma_x), yy = square(sigma_y), xy = rho_xy .* sigma_x .* sigma_y;
}
parameters {
  real intercept, slope;
}
model {
  y ~ normal(intercept + slope * x, sqrt(yy + square(slope) * xx - 2 * slope * xy));
}
