"""Drawing routines that several figures share. They depend only on arrays and axes."""
