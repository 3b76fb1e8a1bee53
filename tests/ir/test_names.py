"""A printed program names each primitive and each field of its attribute."""

from collections import Counter

from tests.ir.primitives import PRIMITIVES


def test_names_are_unique():
    assert [name for name, count in Counter(op.name for op in PRIMITIVES).items() if count > 1] == []


def test_a_name_is_that_of_the_primitives_variable():
    def matches(name, variable):  # A private variable leaves out what its module's name says.
        return name == variable.lower() or (variable.startswith("_") and f"_{name}".endswith(variable.lower()))

    odd = {op.name for op, variables in PRIMITIVES.items() if not any(matches(op.name, x) for x in variables)}
    assert odd <= {"copysign"}  # the name of an LLVM intrinsic
