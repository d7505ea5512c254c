"""Hydra configs of `lit-layerstats-train`, installed as `lit_layerstats.conf`."""
