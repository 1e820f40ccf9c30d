"""Rules that belong to a method: drawing masks, summing covariances and mixing cases."""
