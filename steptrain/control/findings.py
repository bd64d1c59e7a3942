"""What `steptrain doctor` finds. The host's health route answers with the same."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Finding(BaseModel):
    model_config = ConfigDict(frozen=True)

    check: str
    status: Literal["ok", "warning", "broken", "skipped"]
    detail: str
    remedy: str | None = None


class Health(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: str
    findings: list[Finding]
