# A Markov network on a square: neighbours tend to agree, except for one pair that tends to disagree.
# No directed graph has exactly its independences:
#   pgm independent specs/four-friends.yaml A C --given B --given D
title: Four opinions
nodes:
  A: {states: [against, for]}         # states and no table: a field node
  B: {states: [against, for]}
  C: {states: [against, for]}
  D: {states: [against, for]}
factors:
  AB:
    over: [A, B]
    table: {"against, against": 8, "against, for": 2, "for, against": 1, "for, for": 5}
  BC: {log: 2 * (B == C)}
  CD: {log: -1.5 * (C == D)}
  DA: {log: 2 * (D == A)}
