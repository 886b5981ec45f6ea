"""The adapter to sbi's trainer interface."""
