"""The file container, atomic writes and file locks."""
