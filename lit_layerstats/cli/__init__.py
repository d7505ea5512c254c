"""The `lit-layerstats` and `lit-layerstats-train` commands."""
