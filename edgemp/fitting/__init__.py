"""The steps that take a bundle and return a new one."""
