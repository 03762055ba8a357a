"""What a running cluster tells its operator."""

from typing import Protocol


class Display(Protocol):
    def progress(self, who: str, phase: str) -> None: ...

    def note(self, message: str) -> None: ...

    def ready(self, url: str, model: str) -> None: ...
