"""Open a PyTorch model, load its weights, and borrow it without changing it."""
