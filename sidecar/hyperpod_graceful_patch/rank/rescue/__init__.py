"""`checkpoint-on-failure`: when a rank is lost, the survivors save the last whole step.

A *mark* is a point between two updates that a run can be resumed from. A *note* is what only one rank knows
at such a point, and a neighbour keeps a copy. docs/design/architecture.md tells how they become a checkpoint.
"""
