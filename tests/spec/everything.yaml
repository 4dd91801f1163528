# Uses every key of the language.
title: "All: of it"
functions:
  sed: code/models.py:sed
data:
  homes: tables/homes.csv
  counties:
    file: counties.csv
    key: county
    columns: {uranium: log U (ppm), second: 2}
    where: state == 'MN' and not is_missing(uranium)
    missing: [-99, ""]
  schools:
    key: id
    values:
      id: [007, no]
      y: [28, ""]
  noisy: {file: noisy.png, plate: [row, col], mask: seen.png}
plates:
  component: 010
  band: [g, no, "12:30"]
  county: {levels: [homes.county, counties.county]}
  coef: {columns: x*}
  next: {like: component}
nodes:
  on: 1e-3
  grid:
    value: [[1, 2], [on, "f(3, 4)"]]
  mu: &located
    dist: normal(0, 1)
    plate: component
    ordered: component
    lower: 0
    upper: 9
    marginalise: false
    label: $\mu$
    unit: deg C
  nu:
    <<: *located
    upper: 5
  y:
    dist: >-
      normal(mu + shift(y, homes),
             1)
    first: normal(0, 1)
    observed: y
    when: x > 0
    is_upper_limit: faint
    is_lower_limit: bright
  level: {states: [very low, high], table: [0.6, 1 - 0.6], observed: very low}
  spin: {states: [-1, 1]}
  grade:
    states: [A, B]
    given: [level, spin]
    table:
      very low, -1: [0.3, 0.7]
      high,1: [0.9, 0.1]
  seen: {selects: y > 0}
  sketch: {}
edges: [level -> grade -- spin]
factors:
  friends:
    over: [level, spin]
    table: {"high, 1": 30}
  pull: {plate: row, log: on * spin, normalise: false}
sampler: {method: nuts, seed: 12345678901234567890, ess: 2e3, max_time: 0.5}
report:
  parameters: [mu, nu]
  save: grid
  outliers: y > 3
  threshold: 0
  plot: {x: log(x), y: y, by: band, log: [y]}
expect:
  - that: on > 0
    probability: 0.95
