# @package _global_
model:
  _target_: lit_layerstats.experiment.models.pretrained.PretrainedLanguageModel
  name: distilbert/distilgpt2  # a causal language model's name or folder
  tokenizer: ${.name}

training:
  base: {max_steps: 50, lr: 5.0e-5, warmup_steps: 5, batch_size: 4}
  novel: {max_steps: 20, lr: 5.0e-5, batch_size: 4}
