"""What `check` found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scg.display.table import Table, Tabular

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"


class Finding(NamedTuple):
    """The two slopes along one direction."""

    direction: str
    verdict: str
    gradient: float
    reference: float
    stderr: float  # of their difference
    bound: float  # a larger relative bias is ruled out
    note: str = ""


@dataclass(repr=False, eq=False)
class Check(Tabular):
    """True only if it passed."""

    findings: list[Finding]
    reference: str
    notes: list[str]

    @property
    def verdict(self) -> str:
        verdicts = {finding.verdict for finding in self.findings}
        return FAILED if FAILED in verdicts else PASSED if verdicts == {PASSED} else INCONCLUSIVE

    @property
    def ok(self) -> bool:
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
