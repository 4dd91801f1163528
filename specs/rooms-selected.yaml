# The same population as rooms.yaml, but only readings above zero were recorded.
# Without the `recorded` node, mu is overestimated and tau underestimated.
title: Room temperatures, with a selection effect
data:
  rooms: ../data/rooms-selected.csv
nodes:
  mu: {dist: "normal(0, 10)", unit: °C}
  tau: {dist: halfnormal(5), unit: °C}
  temperature:
    plate: rooms
    dist: normal(mu, tau)
  y:
    dist: normal(temperature, y_err)
    observed: y
  recorded:
    selects: y > 0                    # or a probability, such as sigmoid(y / 0.5)
