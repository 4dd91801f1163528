data {
  int N;
  vector[N] y;
}
parameters {
  array[2] simplex[2] transition;
  positive_ordered[2] mu;
}
model {
  vector[N] first = -0.5 * square(y - mu[1]), second = -0.5 * square(y - mu[2]);
  vector[2] from1 = log(transition[1]), from2 = log(transition[2]);
  real in1 = first[1], in2 = second[1];
  for (t in 2:N) {
    real next1 = log_sum_exp(in1 + from1[1], in2 + from2[1]) + first[t];
    in2 = log_sum_exp(in1 + from1[2], in2 + from2[2]) + second[t];
    in1 = next1;
  }
  mu ~ normal([3, 10]', 1);
  target += log_sum_exp(in1, in2);
}
