"""What `check` found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scg.display.table import Table, Tabular

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"


class Finding(NamedTuple):
    """The evidence along one direction, which is one row of a check's table.

    Attributes:
        direction: The direction's label, such as "w[2]".
        verdict: "passed", "failed" or "inconclusive".
        gradient: The slope by the surrogate's gradient.
        reference: The slope by finite differences of the expected cost.
        stderr: The standard error of their difference.
        bound: A relative bias larger than this is ruled out.
        note: Why the verdict is inconclusive, if it is.
    """

    direction: str
    verdict: str
    gradient: float
    reference: float
    stderr: float
    bound: float
    note: str = ""


@dataclass(repr=False, eq=False)
class Check(Tabular):
    """The result of `scg.check`. It prints as a table, and is true only if the check passed.

    Attributes:
        findings: The evidence along each direction.
        reference: How the expected cost was found, in words.
        notes: Remarks, such as which parameters were not checked.
    """

    findings: list[Finding]
    reference: str
    notes: list[str]

    @property
    def verdict(self) -> str:
        """The overall verdict: "failed" if any direction failed, "passed" if all passed, else "inconclusive"."""
        verdicts = {finding.verdict for finding in self.findings}
        return FAILED if FAILED in verdicts else PASSED if verdicts == {PASSED} else INCONCLUSIVE

    @property
    def ok(self) -> bool:
        """Whether the verdict is "passed"."""
        return self.verdict == PASSED

    def __bool__(self) -> bool:
        return self.ok

    def parts(self) -> Sequence[str | Table]:
        rows = [
            (
                x.direction,
                f"{x.gradient:.5g}",
                f"{x.reference:.5g}",
                f"{x.stderr:.2g}",
                "" if x.verdict == FAILED or not x.bound < 10 else f"{100 * x.bound:.3g}%",
                x.verdict + f": {x.note}" * bool(x.note),
            )
            for x in self.findings
        ]
        table = Table(("along", "gradient", "reference", "standard error", "bias under", "verdict"), rows, (1, 2, 3, 4))
        outcome = "is inconclusive" if self.verdict == INCONCLUSIVE else self.verdict
        return [f"The check {outcome}. Its reference is {self.reference}.", *[table] * bool(rows), *self.notes]
