# The student network, with the tables of Koller and Friedman (2009). Try:
#   pgm query specs/student.yaml intelligence --given grade=C
#   pgm independent specs/student.yaml difficulty intelligence --given letter
title: The student network
nodes:
  difficulty: {states: [easy, hard], table: [0.6, 0.4]}
  intelligence: {states: [low, high], table: [0.7, 0.3]}
  sat:
    states: [poor, good]
    given: [intelligence]
    table: {low: [0.95, 0.05], high: [0.2, 0.8]}
  grade:
    states: [A, B, C]
    given: [difficulty, intelligence]
    table:
      easy, low: [0.3, 0.4, 0.3]
      easy, high: [0.9, 0.08, 0.02]
      hard, low: [0.05, 0.25, 0.7]
      hard, high: [0.5, 0.3, 0.2]
  letter:
    states: [weak, strong]
    given: [grade]
    table: {A: [0.1, 0.9], B: [0.4, 0.6], C: [0.99, 0.01]}
