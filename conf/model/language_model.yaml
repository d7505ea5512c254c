_target_: lit_layerstats.experiment.models.language.SmallLanguageModel
width: 64
depth: 4
heads: 4
