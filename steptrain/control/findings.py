"""What `steptrain doctor` and the health route find. Apart from doctor.py, which imports the executors."""

from typing import Literal

from pydantic import BaseModel


class Finding(BaseModel, frozen=True):
    check: str
    status: Literal["ok", "warning", "broken", "skipped"]
    detail: str
    remedy: str | None = None


class Health(BaseModel, frozen=True):
    version: str
    findings: list[Finding]
