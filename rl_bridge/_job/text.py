"""Text from users and peers, made safe to show."""


def plain(text: str) -> str:
    """The same text on one line, with whatever a terminal would act on or hide spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
