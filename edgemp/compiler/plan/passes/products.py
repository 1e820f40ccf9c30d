"""Replace each matrix product with calls of its rules, and use fixed point around those in int8 if there is no FPU."""

from edgemp.compiler.plan.passes import float_products, integer_products
from edgemp.compiler.plan.passes.fixed_point.maps import expand_call, expand_map, expand_sum
from edgemp.compiler.plan.passes.fixed_point.products import expand_product
from edgemp.compiler.plan.passes.prune import prune
from edgemp.compiler.plan.passes.rewriting import Rewriter
from edgemp.compiler.plan.steps import Action, Call, Map, Product, Step, Sum, actions
from edgemp.compiler.plan.storage import Storage


def tile(steps: list[Step], storage: Storage, rough_slopes: bool, allows_fixed_point: bool) -> list[Step]:
    """Slopes may be rough where they are only summed into variances, and never delivered as a Jacobian."""
    has_integers = any(isinstance(action, Product) and action.matrix.is_integer for action in actions(steps))
    in_fixed_point = has_integers and allows_fixed_point

    def expand(plan: Rewriter, step: Action) -> None:
        match step:
            case Product() if not step.matrix.is_integer:
                plan.steps += float_products.calls(step, storage)
            case Product() if in_fixed_point:
                expand_product(plan, step, rough_slopes)
            case Product():
                integer_products.expand(plan, step, rough_slopes)
            case Map() if in_fixed_point:
                expand_map(plan, step)
            case Sum() if in_fixed_point:
                expand_sum(plan, step)
            case Call() if in_fixed_point:
                expand_call(plan, step)
            case _:
                plan.steps.append(step)

    read = {place.memory for action in actions(steps) for place in action.reads}
    return prune(Rewriter(storage, read, {}).rewritten(steps, expand))
