# @package _global_
defaults:
  - override /callbacks: tokens

dataset:
  _target_: lit_layerstats.experiment.data.text.TextData
  name: text
  path: null        # a text or FASTA file, gzipped or not; null for Python's own help topics
  novel_path: null  # the file that the novel phase takes its k documents from
  documents: lines  # what a document of a text file is: lines or paragraphs
  row_length: 128
  tokenizer: ${oc.select:model.tokenizer,null}  # null for bytes
