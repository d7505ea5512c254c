# Arguments of lightning.Trainer. Add others with +trainer.NAME=VALUE.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true
accumulate_grad_batches: 1
gradient_clip_val: null
log_every_n_steps: 10
enable_progress_bar: true
enable_model_summary: false
