_target_: lit_layerstats.experiment.models.classifier.PatchClassifier
width: 48
depth: 2
heads: 4
