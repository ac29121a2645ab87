# Data as hard as the field's. Give it after a model's config.
data:
  load_range: [0.6, 1.1]
  independent_q: true
  merit_order: 0.5
  setpoint_range_pu: [0.98, 1.06]
  impedance_spread: 0.2
  generator_outages: 0.2
  most_generators_out: 3
  near_collapse: 0.05
