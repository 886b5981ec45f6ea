"""The built-in inverse problems. Each subclasses `sbi_cfmtr.Task`, and uses only its public API."""
