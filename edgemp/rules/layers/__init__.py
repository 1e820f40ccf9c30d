"""Rules for the layers other than activations."""
