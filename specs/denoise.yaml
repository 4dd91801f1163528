# A black and white image in which one pixel in seven was flipped. `pgm run` draws image.png;
# `pgm query specs/denoise.yaml --map` gives the most probable image exactly.
title: Denoising with an Ising prior
data:
  noisy: {file: ../data/noisy-shapes.txt, plate: [row, column]}
nodes:
  clean: {plate: [row, column], states: [-1, 1]}
  white: mean(clean > 0, row, column)
  seen:
    dist: bernoulli(where(clean > 0, 6 / 7, 1 / 7))
    observed: noisy
factors:
  smooth:
    plate: [row, column]
    log: 0.6 * clean * (shift(clean, row, fill=0) + shift(clean, column, fill=0))
