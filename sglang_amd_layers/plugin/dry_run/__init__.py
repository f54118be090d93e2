"""The child processes in which SGLang builds a model without serving it."""
