"""The private and unexported names of sbi that this package uses.

Import from the submodules, so that a module loads only the parts of sbi that it needs.
"""
