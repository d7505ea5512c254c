defaults:
  - layer_stats
  - _self_

batches:
  _target_: lit_layerstats.BatchMonitor
  _convert_: all
  every_n_train_steps: null
  check_first_n_batches: 2
  strict: false
