"""Watch one call of a model, and report its operations to the builder."""
