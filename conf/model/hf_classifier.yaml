# @package _global_
model:
  _target_: lit_layerstats.experiment.models.pretrained_classifier.PretrainedClassifier
  name: sentence-transformers/all-MiniLM-L6-v2  # an encoder's or decoder's name or folder
  tokenizer: ${.name}

training:
  base: {max_steps: 200, lr: 5.0e-5, warmup_steps: 20, batch_size: 16}
  novel: {max_steps: 20, lr: 5.0e-5, warmup_steps: 2, batch_size: 16}
