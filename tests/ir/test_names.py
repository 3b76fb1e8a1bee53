"""A printed program names each primitive and each field of its attribute."""

import pickle
from collections import Counter

import numpy as np

import scg
from scg.ir.ops.reductions import CUMSUM
from tests.ir.primitives import PRIMITIVES


def test_names_are_unique():
    assert [name for name, count in Counter(op.name for op in PRIMITIVES).items() if count > 1] == []


def test_a_name_is_that_of_the_primitives_variable():
    def matches(name, variable):  # A private variable leaves out what its module's name says.
        return name == variable.lower() or (variable.startswith("_") and f"_{name}".endswith(variable.lower()))

    odd = {op.name for op, variables in PRIMITIVES.items() if not any(matches(op.name, x) for x in variables)}
    assert odd <= {"copysign"}  # the name of an LLVM intrinsic


def test_an_attribute_has_named_fields_even_if_it_is_given_as_a_plain_tuple():
    x = scg.Graph().input("x", np.ones(3))
    e = CUMSUM.make(x, attr=(-1, False, True))
    assert e.attr._asdict() == {"axis": -1, "reverse": False, "exclusive": True}
    assert CUMSUM.make(x, attr=e.attr) is e
    assert pickle.loads(pickle.dumps(e)).attr.exclusive
