// Centred, since five weighings measure each rat well.
data {
  int N, R;
  array[N] int rat;
  vector[N] age, weight;
}
transformed data {
  vector[N] days = age - 22;
}
parameters {
  real mean_size, mean_growth;
  real<lower=0> size_precision, growth_precision, precision;
  vector[R] size22, growth;
}
transformed parameters {
  real sigma = inv_sqrt(precision);
}
model {
  [mean_size, mean_growth] ~ normal(0, 1000);
  [size_precision, growth_precision, precision] ~ gamma(0.001, 0.001);
  size22 ~ normal(mean_size, inv_sqrt(size_precision));
  growth ~ normal(mean_growth, inv_sqrt(growth_precision));
  weight ~ normal(size22[rat] + growth[rat] .* days, sigma);
}
generated quantities {
  real birth_weight = mean_size - 22 * mean_growth;
}
