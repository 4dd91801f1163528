# A ridge penalty on the cosine transform, stronger at high frequencies. A uniform one would leave
# every unobserved pixel at 0.
title: An image from a quarter of its pixels, under L2
data:
  samples: ../../data/scattered.csv
plates:
  row: 32
  column: 32
nodes:
  coefficient:
    plate: [row, column]
    dist: normal(0, 10 / (index(row)^2 + index(column)^2))
  image:
    plate: [row, column]
    value: idct(coefficient, row, column)
  brightness:
    dist: normal(image[i, j], 0.02)
    observed: brightness
