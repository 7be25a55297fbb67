"""Log lines that name their driver and their claim, in the text and as fields."""

import logging
from collections.abc import MutableMapping
from typing import Any

from kubeplug.model.grant import Claim


def claim_text(claim: Claim) -> str:
    return f"{claim.namespace}/{claim.name}"


class DriverLog(logging.LoggerAdapter[logging.Logger]):
    """Takes finished text, with no arguments to fill in."""

    def __init__(self, logger: logging.Logger, driver: str) -> None:
        super().__init__(logger)
        self._driver = driver

    def process(self, msg: object, kwargs: MutableMapping[str, Any]) -> tuple[str, MutableMapping[str, Any]]:
        return f"{self._driver}: {msg}", {**kwargs, "extra": {"driver": self._driver, **kwargs.get("extra", {})}}

    def of_claim(self, level: int, claim: Claim, text: str) -> None:
        self.log(level, f"claim {claim_text(claim)}: {text}", extra={"claim": claim_text(claim), "uid": claim.uid})
