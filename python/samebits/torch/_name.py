"""What debug configs know a module by."""

from .. import debug


class Name:
    """A part that has no name of its own has that of its `owner`, with its `place` after it."""

    def __init__(self, text: str | None = None) -> None:
        self.text = text
        self.owner: Name | None = None
        self.place = ""

    def resolve(self) -> str:
        """A module without a name gets one from the first session that meets it."""
        if self.text is None and self.owner is not None:
            return f"{self.owner.resolve()}.{self.place}"
        if self.text is None:
            self.text = f"Layer_{next(debug._unnamed)}"
        return self.text
