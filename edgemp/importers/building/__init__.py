"""The second stage: turn the operations that a front end reports into the nodes of a network."""
