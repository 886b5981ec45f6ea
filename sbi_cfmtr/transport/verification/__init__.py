"""The independent check of a transport result against reference draws of the posterior.

A method's diagnostics cannot detect a mode that it never visited. So `mode_search` optimizes from
many starts, `reference` samples the posterior with the modes found, and `comparison` tests
particles against those draws.
"""
