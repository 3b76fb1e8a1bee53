"""Finds the library's primitives, so that a new one joins the tests by itself."""

import importlib
import importlib.util
import pkgutil

import scg
from scg.ir.expr import Primitive


def _variable_names():
    has_jax = importlib.util.find_spec("jax") is not None
    found = {}
    for module in pkgutil.walk_packages(scg.__path__, "scg.", onerror=lambda name: None):
        if has_jax or not ("jax" in module.name or "interop" in module.name):
            for name, value in vars(importlib.import_module(module.name)).items():
                if isinstance(value, Primitive):
                    found.setdefault(value, set()).add(name)
    return found


PRIMITIVES = _variable_names()  # each with the names of the variables that hold it
