# A smooth signal of unknown amplitude and time scale, with noise of unknown sd (drawn as 0.25).
title: A Gaussian process
data:
  epochs: ../data/light-curve.csv
nodes:
  amplitude: halfnormal(2)
  length: lognormal(0, 1)
  noise: halfnormal(1)
  signal:                             # needs no jitter: only signal plus noise is ever factorised
    plate: epochs
    dist: mvnormal(0, amplitude^2 * rbf(t, length), over=epochs)
  flux:
    dist: normal(signal, noise)
    observed: flux
