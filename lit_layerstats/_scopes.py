"""What the names of scopes and modules mean. Unlike `layout`, this imports no torch, so a history loads quickly."""

MODULE = "module/"
ATTENTION = "attention"
# Where the outer scopes are listed; the hidden layers stand at 0.
OUTER_DEPTHS = {"embedding": -1, ATTENTION: 1, "final_norm": 1, "head": 2, "other": 3}


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(f"{module}.")
