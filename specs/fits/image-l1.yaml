# A lasso on the cosine transform, which recovers the few nonzero frequencies.
title: An image from a quarter of its pixels, under L1
data:
  samples: ../../data/scattered.csv
plates:
  row: 32
  column: 32
nodes:
  coefficient:
    plate: [row, column]
    dist: laplace(0, 0.05)
  image:
    plate: [row, column]
    value: idct(coefficient, row, column)
  brightness:
    dist: normal(image[i, j], 0.02)
    observed: brightness
