# Ten binary units, joined by the weights in a table of links.
title: A Boltzmann machine
data:
  units: {file: ../data/units.csv, key: unit}
  links: ../data/links.csv            # columns i, j, weight
nodes:
  s: {plate: units, states: [-1, 1]}
  activity: mean(s)
factors:
  pairs: {plate: links, log: "weight * s[i] * s[j]"}
  biases: {plate: units, log: bias * s}
