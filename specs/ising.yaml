# `make ising` runs this at eleven temperatures, and plots the results beside Onsager's exact curves.
title: The Ising model on a torus
plates: {row: 32, column: 32}
nodes:
  temperature: 2.5                    # the critical one is 2.269
  spin: {plate: [row, column], states: [-1, 1]}
  bonds: spin * (roll(spin, row) + roll(spin, column))
  energy: -mean(bonds, row, column)
  magnetisation: abs(mean(spin, row, column))
factors:
  coupling: {plate: [row, column], log: bonds / temperature}
