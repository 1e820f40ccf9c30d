"""From a bundle to a checked build: join the steps, and choose a precision and a method within a budget."""

from edgemp.deployment.budget import Budget
from edgemp.deployment.search import Deployment, Search

__all__ = ["Budget", "Deployment", "Search"]
