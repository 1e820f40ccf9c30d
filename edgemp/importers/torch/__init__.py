"""The PyTorch front end: it records one call of the model."""
