"""Sets of measurements, their schema, and tables."""
