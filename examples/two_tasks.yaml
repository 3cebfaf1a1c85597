# Two tasks in turn, each with a second layer of its own. After the switch, the network forgets the
# first task.

studies:
  two_tasks_rate:
    kind: rate
    equations: &lines |
      c(0) = [0.5, -1]
      late = step(alpha - switch)
      y0 = (1 - late) * sigma(z1) + late * sigma(z2)
      f = mean(((1 - late) * a + late * c) * sigma(h))
      dc = -gamma_second * grad(loss, c)
      first_task = (sigma(z1) - mean(a * sigma(h)))^2
      second_task = (sigma(z2) - mean(c * sigma(h)))^2
    <<: &model {p: 2, gamma: 2, gamma_second: 1, measures: [first_task, second_task]}
    parameters: {switch: 0.55}
  two_tasks:
    kind: sweep
    equations: *lines
    <<: *model
    parameters: {switch: 15}
    d: 2000
    horizon_alpha: 40
    records: 161
