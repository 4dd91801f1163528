# The Tikhonov matrix takes second differences, so that a rough spectrum is penalised.
title: Deconvolution with a Tikhonov matrix
data:
  channels: ../../data/blurred.csv
  Gamma: {file: ../../data/second-differences.txt, plate: [bend, bin]}
nodes:
  penalty: 4
  response: exp(-0.5 * ((position - index(bin)) / 3)^2) / (3 * sqrt(2 * pi))
  spectrum:
    plate: bin
    dist: flat()
  signal:
    dist: normal(sum(response * spectrum, bin), 0.1)
    observed: signal
factors:
  roughness:
    plate: bend
    log: -0.5 * penalty * sum(Gamma * spectrum, bin)^2
    normalise: false
