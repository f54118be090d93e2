"""Subclasses of SGLang's layers and wrappers of its functions. Each only translates SGLang's call into an op,
and says where a model makes it.

Subclasses keep the stock class's name, because SGLang tests some of them by name. They reach the stock class through
`super()` alone: SGLang's hook registry rebinds every module-level reference to a class that it replaces.
"""
