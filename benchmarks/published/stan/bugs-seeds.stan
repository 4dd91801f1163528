data {
  int N;
  vector[N] variety, extract;
  array[N] int sown, germinated;
}
transformed data {
  vector[N] both = variety .* extract;
}
parameters {
  real alpha0, alpha1, alpha2, alpha12;
  real<lower=0, upper=10> sigma;
  vector[N] z;
}
model {
  [alpha0, alpha1, alpha2, alpha12] ~ normal(0, 1000);
  z ~ std_normal();
  germinated ~ binomial_logit(sown, alpha0 + alpha1 * variety + alpha2 * extract + alpha12 * both + sigma * z);
}
