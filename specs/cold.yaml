# Two causes of one effect. Observing one explains away the other:
#   pgm query specs/cold.yaml run_down --given cold=yes
#   pgm query specs/cold.yaml run_down --given cold=yes --given exposed=yes
title: Catching a cold
nodes:
  season: {states: [summer, winter], table: [0.5, 0.5]}
  exposed:
    states: [no, yes]
    given: [season]
    table: {summer: [0.9, 0.1], winter: [0.55, 0.45]}
  run_down: {states: [no, yes], table: [0.75, 0.25]}
  spared: 0.97 * where(exposed == 'yes', 0.5, 1) * where(run_down == 'yes', 0.7, 1)   # a noisy OR
  cold: {states: [no, yes], table: [spared, 1 - spared]}
  sneezing:
    states: [no, yes]
    given: [cold]
    table: {no: [0.92, 0.08], yes: [0.2, 0.8]}
