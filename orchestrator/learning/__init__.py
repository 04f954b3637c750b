"""Learning one more task.

`pipeline` checks a whole call of `learn`, `learner` is the paper's Algorithm 1 for one task,
`ray_train` runs the workload's training on a cluster, and `trainer` is its gradient descent.
"""
