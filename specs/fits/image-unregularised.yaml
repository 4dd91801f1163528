# 256 samples cannot determine 1,024 coefficients, so only the lowest 8 x 8 frequencies are kept.
title: An image from a quarter of its pixels, with no penalty
data:
  samples: ../../data/scattered.csv
plates:
  row: 32
  column: 32
  down: 8
  across: 8
nodes:
  kept:
    plate: [down, across]
    dist: flat()
  padded: sum(kept * (index(down) == index(row)), down)
  coefficient: sum(padded * (index(across) == index(column)), across)
  image:
    plate: [row, column]
    value: idct(coefficient, row, column)
  brightness:
    dist: normal(image[i, j], 0.02)
    observed: brightness
