"""Finds the end of the first sentence in prose."""

import re

from omni_replica.speech.english.abbreviations import MAY_END, NEVER_END, NUMBERED, OPENING_WORDS
from omni_replica.speech.markdown import SILENT_TAGS

# Not `(...)*+`: before Python 3.11.5, that keeps a part of a repetition that has failed.
LINE_MARKERS = r"\s*+(?>(?:(?:>|[-*+] |\d{1,9}[.)] ) *+)*)"

# A full stop ends a sentence only once the space after it has been seen: "3." may yet become "3.14".
_BOUNDARY = re.compile(
    rf"""(?<![.!?…])[.!?…।؟]++["'”’»)\]*_~]*+\s|[。！？]|\n"""  # noqa: RUF001
    rf"|(?=<(?:{SILENT_TAGS})>\n)|[.!?](?=<(?:{SILENT_TAGS})>)"
)
# No sentence ends within these. One that is still open runs to the end of the text so far.
_SPAN = re.compile(
    "|".join(
        [
            r"(?<!`)(`++).*?(?:\1|\Z)",
            r"\$\$.*?(?:\$\$|\Z)",
            r"(?<![\w$])\$(?=\\|[A-Za-z](?![A-Za-z])).*?(?:\$|\Z)",
            r"\\\(.*?(?:\\\)|\Z)",
            r"\[[^\]\n]*+(?:\](?:\([^)\n]*+(?:\)|\Z))?|\Z)",
            rf"(?<![.!?])<({SILENT_TAGS})>(?=.).*?(?:</\2>|\Z)",
        ]
    )
)
_WHOLE_LINE = re.compile(rf"{LINE_MARKERS}(?:\||~~~|\\begin\{{)")
_LIST_NUMBER = re.compile(rf"{LINE_MARKERS}|[\s#>*_-]*+(?:\d+|[a-z]|[ivx]+|[IVX]+)\.[*_]*\s")
_LONGEST_ABBREVIATION = 12
_NEVER_AN_END = re.compile(rf"\b(?:{NEVER_END})\.\s\Z")
# "No. 5", but "No. It is not."
_NEXT_CHARACTER_DECIDES = re.compile(rf"\b(?:{NUMBERED}|[IVX]{{2,}})\. \Z")
# "Elm St. He left", but "Visit St. Louis".
_NEXT_WORD_DECIDES = re.compile(rf"(?:(?<![°'’])\b(?:{MAY_END}|[A-HJ-Z])|\.[A-Z]|\d[ap]\.m)\. \Z")  # noqa: RUF001
_FACTORIAL = re.compile(r"(?:\d|\b[nkr]|\))! \Z")
_NEXT_WORD = re.compile(r"""[ "“*_(]*+([^\W\d_]*+)(.?)""", re.DOTALL)


def sentence_end(text: str, can_wait: bool) -> int:
    """The length of the first sentence, or 0 if it has not ended. Later text never moves an end."""
    start = len(text) - len(text.lstrip())  # Blank lines go with the next sentence.
    if _WHOLE_LINE.match(text):
        return text.find("\n", start) + 1
    for boundary in _BOUNDARY.finditer(_without_spans(text), start):
        is_end = not boundary[0].endswith(" ") or _is_end(text, boundary.end())
        if is_end is None and can_wait:
            return 0
        if is_end:
            return boundary.end()
    return 0


def forced_end(text: str) -> int:
    """Where to cut a sentence that is too long."""
    if blank := len(text) - len(text.lstrip()):
        return blank
    for candidate, gap in ((_without_spans(text), ", "), (_without_spans(text), " "), (text, " ")):
        if gap in candidate:
            return candidate.rfind(gap) + len(gap)
    return text.rfind("<") if "<" in text[1:] else len(text)  # A closing tag stays whole.


def _without_spans(text: str) -> str:
    return _SPAN.sub(lambda span: "x" * len(span[0]), text)


def _is_end(text: str, end: int) -> bool | None:
    """Whether a sentence ends here, or None if that depends on text that has not arrived."""
    start = max(0, end - _LONGEST_ABBREVIATION)
    if _LIST_NUMBER.fullmatch(text, 0, end) or _NEVER_AN_END.search(text, start, end):
        return False
    following = text[end : end + 1]
    if _FACTORIAL.search(text, start, end):
        return following not in "=/\u00d7" if following else None
    if _NEXT_CHARACTER_DECIDES.search(text, start, end):
        return not (following.islower() or following.isdigit()) if following else None
    if _NEXT_WORD_DECIDES.search(text, start, end) and (next_word := _NEXT_WORD.match(text, end)):
        word, after = next_word.groups()
        if not after:
            return None
        return word in OPENING_WORDS and after != "." if word else after == "\n"
    return True
