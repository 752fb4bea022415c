"""Users' text on a terminal."""


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot drive a terminal or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
