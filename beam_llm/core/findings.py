"""The result of one check of a machine or a cloud project."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    cure: str | None = None
    """A shell command. One without a fault is for something that only some jobs need."""
    is_fault: bool = False
    is_certain: bool = True
    """False if the check could not be made, or may have missed something."""

    def __str__(self) -> str:
        mark = "FAULT" if self.is_fault else "note" if self.cure or not self.is_certain else "ok"
        return f"{mark:<6}{self.subject:<15}{self.found}" + (f"\n{'':<21}$ {self.cure}" if self.cure else "")
