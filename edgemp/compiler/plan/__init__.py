"""From a bundle and a method to a list of steps, and from those to the IR.

`entries` is the way in. It and the other planners add `steps` to a `builder`, which runs the passes over them: `prune`,
`products`, `fuse`, `memory` and `lower`.
"""
