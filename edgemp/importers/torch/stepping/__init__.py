"""Find the state of a PyTorch model, and call the model one time step after another."""
