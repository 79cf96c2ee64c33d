"""A user's text on its way to a terminal or a drawing."""

import re

# Control characters, line separators, overrides of the writing direction, and what XML cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(name: object) -> str:
    r"""The name on one line, with control characters spelt out: \x1b, \n. Markup still has to be escaped."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(name))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
