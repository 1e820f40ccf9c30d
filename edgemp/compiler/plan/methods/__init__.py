"""Plan each method: the sweeps through a network's layers, sampling, and the mixing of an ensemble's members."""
