"""Plumbing that every other part shares: arrays, atomic files, shipped assets and templates."""
