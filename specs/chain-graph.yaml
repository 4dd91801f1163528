# Directed edges lead into an undirected pair, which is normalised separately for each state of its parents.
title: A chain graph
nodes:
  north_rain: {states: [dry, wet], table: [0.6, 0.4]}
  south_rain: {states: [dry, wet], table: [0.8, 0.2]}
  north_field: {states: [sound, blighted]}
  south_field: {states: [sound, blighted]}
  harvest:
    states: [good, poor]
    given: [south_field]
    table: {sound: [0.9, 0.1], blighted: [0.3, 0.7]}
    observed: poor
factors:
  north: {log: "(north_field == 'blighted') * where(north_rain == 'wet', 0.5, -2)"}
  south: {log: "(south_field == 'blighted') * where(south_rain == 'wet', 0.5, -2)"}
  spread: {log: 1.5 * (north_field == south_field)}
