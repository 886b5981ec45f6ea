"""The public `Task` class, and the registry of named tasks."""
