"""One training loop and one scoring path, for every task and model."""
