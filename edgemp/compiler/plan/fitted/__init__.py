"""Plan what the fitted steps add to a prediction."""
