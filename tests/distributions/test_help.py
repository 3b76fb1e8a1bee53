"""What `help` shows for a distribution."""

import inspect

import pytest

import scg

FAMILIES = [
    x
    for x in (getattr(scg, name) for name in scg.__all__)
    if inspect.isclass(x) and issubclass(x, scg.Distribution) and x is not scg.Distribution
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_states_its_own_density_and_each_argument(family):
    text = family.__doc__ or ""  # which, unlike `inspect.getdoc`, is never inherited
    assert "Density: " in text or "Probability: " in text
    assert [name for name in inspect.signature(family).parameters if f" {name}: " not in text] == []
