"""The inverse problem, its components, and the quantities that are computed from it."""
