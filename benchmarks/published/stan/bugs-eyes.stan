data {
  int N;
  vector[N] wavelength;
  array[N] int kind;  // 0 where it is unknown
}
transformed data {
  real lowest = min(wavelength);
}
parameters {
  simplex[2] share;
  real<offset=lowest> lambda1;  // starts the chains near the data
  real<lower=0, upper=1000> gap;
  real<lower=0> precision;
}
transformed parameters {
  real lambda2 = lambda1 + gap;
  real sigma = inv_sqrt(precision);
}
model {
  vector[N] first = log(share[1]) - 0.5 * precision * square(wavelength - lambda1);
  vector[N] second = log(share[2]) - 0.5 * precision * square(wavelength - lambda2);
  lambda1 ~ normal(0, 1000);
  precision ~ gamma(0.001, 0.001);
  target += -N * log(sigma);
  for (n in 1:N) {
    if (kind[n] == 1) target += first[n];
    else if (kind[n] == 2) target += second[n];
    else target += log_sum_exp(first[n], second[n]);
  }
}
