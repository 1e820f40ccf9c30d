"""From a bundle to a checked build: join the steps, and choose a precision and a method within a budget."""

from edgemp.deployment.budget import Budget
from edgemp.deployment.request import Request
from edgemp.deployment.result import Deployment
from edgemp.deployment.search import Search

__all__ = ["Budget", "Deployment", "Request", "Search"]
