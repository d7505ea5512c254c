"""What is read from a model during a step, and which rank reads it. Plain PyTorch."""
