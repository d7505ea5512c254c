defaults:
  - _self_
  - model: language_model
  - trainer: default
  - logger: csv
  - callbacks: layer_stats
  - dataset: text
  - override hydra/job_logging: none

task_name: ${dataset.name}
phase: base        # base or novel
mode: train        # train, which also evaluates, or infer
init: base         # what the novel phase starts from: base, scratch, pretrained, random or a checkpoint's path
run: null          # picks the training seed
k_shot: 5
shuffle_seed: 0    # picks the shots
score: null        # the validation score for a tuning sweeper; null for the loss, or the accuracy if Optuna maximizes

ckpt_dir: checkpoints
checkpoint_every_n_steps: 250
token_cache: null  # the folder of tokenized files; null for .tokens in ckpt_dir
inference:
  output_dir: outputs
  ckpt_steps: null  # the checkpoint that mode=infer evaluates; null for the last

dataset:
  name: ${hydra:runtime.choices.dataset}
  novel_settings:
    k_shot: ${k_shot}
    shuffle_seed: ${shuffle_seed}

# batch_size is over all ranks.
training:
  base: {max_steps: 200, lr: 3.0e-3, weight_decay: 0.01, warmup_steps: 20, batch_size: 16}
  novel: {max_steps: 50, lr: 3.0e-4, weight_decay: 0.01, warmup_steps: 0, batch_size: 16}

hydra:
  # Hydra would overwrite a cell's files before the job could refuse to run, so the job writes them itself.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${ckpt_dir}/.sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: .
  job:
    name: lit-layerstats-train
    chdir: false
  callbacks:
    plan:
      _target_: lit_layerstats.experiment.sweep.PlanSweep
