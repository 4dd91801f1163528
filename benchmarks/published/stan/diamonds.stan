data {
  int N, K;
  matrix[N, K] Q;
  matrix[K, K] R_inverse;
  vector[N] log_price;
}
parameters {
  real intercept;
  vector[K] theta;
  real<lower=0> sigma;
}
transformed parameters {
  vector[K] b = R_inverse * theta;
}
model {
  intercept ~ student_t(3, 8, 10);
  target += std_normal_lpdf(b);
  sigma ~ student_t(3, 0, 10);
  log_price ~ normal_id_glm(Q, intercept, theta, sigma);
}
