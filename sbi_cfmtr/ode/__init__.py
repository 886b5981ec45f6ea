"""A batched, differentiable solver for the ordinary differential equations of users' models.

The steps are taken in NumPy, whose operations on small arrays cost a fraction of torch's, and are
repeated in torch only for gradients. Inside this package, values are float64 and on the CPU, and
the batch axis is last, so that each component of M states, (K, M), is contiguous.
"""
