"""Holds a model to its checkpoint.

Before the model is built, the files' `headers` and the config's rules give each layer one of the `formats`. While the
weights load, a `ledger` notes where each tensor goes, and the `audit` then stops a start that does not add up.
"""
