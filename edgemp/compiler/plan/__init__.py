"""From a bundle and a method to a list of steps."""
