"""The last stage: join members, add scalers, and check the network against the model that it came from."""
