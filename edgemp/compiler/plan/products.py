"""The pass that replaces each matrix product with calls of a rule."""

from edgemp.compiler.plan import float_products, integer_products
from edgemp.compiler.plan.steps import Product, Step, inside
from edgemp.compiler.plan.storage import Storage


def tile(steps: list[Step], storage: Storage, rough_slopes: bool) -> list[Step]:
    """Slopes may be rough where they are only summed into variances, and never delivered as a Jacobian."""
    tiled: list[Step] = []
    for step in steps:
        if not isinstance(step, Product):
            tiled.append(inside(step, lambda body: tile(body, storage, rough_slopes)))
        elif step.matrix.is_integer:
            tiled += integer_products.calls(step, storage, rough_slopes)
        else:
            tiled += float_products.calls(step, storage)
    return tiled
