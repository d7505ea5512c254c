"""A page for each finding. They are installed with the package, for `lit-layerstats explain` and the report."""
