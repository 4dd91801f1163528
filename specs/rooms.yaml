# Each room has a true temperature, read once with a noisy thermometer.
# The data were drawn from a population of mean 2 and sd 3.
title: Room temperatures
data:
  rooms: ../data/rooms.csv
nodes:
  mu: {dist: "normal(0, 10)", unit: °C}
  tau: {dist: halfnormal(5), unit: °C}
  temperature:                        # integrated out, and still reported for every room
    plate: rooms
    dist: normal(mu, tau)
  y:
    dist: normal(temperature, y_err)
    observed: y
