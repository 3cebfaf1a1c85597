# The escape time's slope in ln d, over two decades and within 10%.

studies:
  escape_long:
    kind: escape
    d: [1e3, 1e4, 1e5]
    horizon: 280
    records: 141
    seeds: 1024
    tolerance: 0.1
