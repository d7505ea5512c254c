# @package _global_
defaults:
  - override /model: classifier

dataset:
  _target_: lit_layerstats.experiment.data.digits.DigitsData
  name: digits
  held_out: [5, 6, 7, 8, 9]  # the novel classes

training:
  base: {max_steps: 500, batch_size: 64}
  novel: {batch_size: 64}
