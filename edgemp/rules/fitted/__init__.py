"""Rules that apply what the fitted steps found."""
