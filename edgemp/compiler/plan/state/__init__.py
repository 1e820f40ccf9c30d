"""Plan one step of a network with a state: what each method carries, and where it lies in the caller's array."""
