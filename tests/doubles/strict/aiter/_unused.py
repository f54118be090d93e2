"""The rest of AITER: SGLang imports hundreds of its names, and a dense model must call none of them."""

import importlib.machinery
import sys
import types


class Unused:
    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, name):
        return attribute_of(self.__name__)(name)

    def __call__(self, *args, **kwargs):
        raise sys.modules["aiter"].ContractBroken(f"AITER contract broken: the double has no {self.__name__}")


def attribute_of(owner):
    def lookup(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Unused(f"{owner}.{name}")

    return lookup


def module(name, **members):
    made = sys.modules[name] = types.ModuleType(name)
    made.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(made).update(members, __path__=[], __getattr__=attribute_of(name))
    return made


class Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("aiter.") else None

    def create_module(self, spec):
        return module(spec.name)

    def exec_module(self, made):
        pass
