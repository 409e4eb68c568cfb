"""A written sentence as a reader would say it, for voices that would spell out each sign."""

import calendar
import html
import re
import unicodedata
from collections.abc import Callable

Rule = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_BEFORE_A_YEAR = r"(?:\b(?:[Ii]n|[Ss]ince|[Ff]rom|to|until|year)|\b\d\d?(?:st|nd|rd|th)?,)"
_TELEPHONES = (
    r"\+(?=(?:[ ()-]{0,2}\d){9})\d{1,15}(?:[ -]?\(\d{1,4}\) ?\d{1,8})?(?:[ -]\d{2,8}){0,5}",
    r"(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}",
    r"(?!\d\d0-\d{3}0)\d{3}-\d{4}",  # Two round numbers are a range.
)
_MONEY = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "¥": ("yen", "yen", "sen", "sen"),
}
_SCALES = {"k": "thousand", "K": "thousand", "m": "million", "M": "million", "B": "billion", "bn": "billion"}
_UNITS = {
    "km": "kilometer",
    "cm": "centimeter",
    "mm": "millimeter",
    "ml": "milliliter",
    "ms": "millisecond",
    "kg": "kilogram",
    "mg": "milligram",
    "lb": "pound",
    "lbs": "pound",
    "oz": "ounce",
    "min": "minute",
    "KB": "kilobyte",
    "MB": "megabyte",
    "GB": "gigabyte",
    "TB": "terabyte",
    "mph": "mile per hour",
    "km/h": "kilometer per hour",
    "°C": "degree Celsius",
    "°F": "degree Fahrenheit",
}
_ABBREVIATIONS = {
    "Mr": "Mister",
    "Mrs": "Missus",
    "Ms": "Miz",
    "Prof": "Professor",
    "Mt": "Mount",
    "Jr": "Junior",
    "Sr": "Senior",
    "vs": "versus",
    "approx": "approximately",
    "Fig": "Figure",
    "e.g": "for example",
    "i.e": "that is",
}
_MONTHS = {name[:3]: name for name in calendar.month_name[1:]} | {"Sept": "September"}
_FRACTIONS = {
    "1/2": "one half",
    "1/3": "one third",
    "2/3": "two thirds",
    "1/4": "one quarter",
    "3/4": "three quarters",
}
_SIGNS = {"*": "times", "<": "is less than", ">": "is greater than"}
_KEPT_SYMBOLS = "°©®"
_JOINERS = re.compile("[\ufe00-\ufe0f\u20e3\u200b\ufeff\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f\x00-\x08]")


def speakable(sentence: str, language: str) -> str:
    """Without markup and emoji. In English, amounts, dates and abbreviations are written out too."""
    text = html.unescape(_apply(_MARKUP, sentence))
    if re.match("en(?![a-z])", language):
        text = _apply(_ENGLISH, text)
    text = "".join(" " if _is_picture(character) else character for character in _JOINERS.sub("", text))
    return " ".join(_apply(_LEFT_OVER, text).split())


def _apply(rules: list[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _is_picture(character: str) -> bool:
    is_symbol = unicodedata.category(character) == "So" and character not in _KEPT_SYMBOLS
    # Emoji that are newer than this Python have no category yet.
    return is_symbol or "\U0001f000" <= character <= "\U0001faff" or "←" <= character <= "⇿"


def _money(match: re.Match[str]) -> str:
    one, many, small_one, small_many = _MONEY[match[1]]
    if scale := match[3] or _SCALES.get(match[4]):
        return f"{match[2]} {scale} {many}"
    whole, _, fraction = match[2].partition(".")
    if len(fraction) not in (0, 2):
        return f"{match[2]} {many}"
    cents = int(fraction or 0)
    large = [f"{whole} {one if whole == '1' else many}"] if whole != "0" or not cents else []
    return " and ".join(large + ([f"{cents} {small_one if cents == 1 else small_many}"] if cents else []))


def _measure(match: re.Match[str]) -> str:
    noun, *rest = _UNITS[match[2]].split()
    return " ".join([match[1], noun if match[1] == "1" else f"{noun}s", *rest])


def _date(match: re.Match[str]) -> str:
    day = int(match[3])
    ending = "th" if 11 <= day <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    return f"{calendar.month_name[int(match[2])]} {day}{ending}, {match[1]}"


def _telephone(match: re.Match[str]) -> str:
    groups = ", ".join(" ".join(group) for group in re.findall(r"\d+", match[0]))
    return f"plus {groups}" if match[0][0] == "+" else groups


def _in_pairs(first: str, second: str, if_zero: str) -> str:
    """As years and times of day are said."""
    return (
        f"{first} {if_zero if second == '00' else f'oh {second[1]}' if second[0] == '0' else second}".strip()
    )


def _decade(match: re.Match[str]) -> str:
    names = "hundreds tens twenties thirties forties fifties sixties seventies eighties nineties"
    return f"{match[1] or ''} {names.split()[int(match[2])]}"


def _fraction(match: re.Match[str]) -> str:
    return f"{match[1]}and {_FRACTIONS[match[2]]}" if match[1] else _FRACTIONS[match[2]]


def _rules(*rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[Rule]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_MARKUP = _rules(
    (r"^\s*(```|~~~)[\w+-]*\s*$", ""),
    (r"^\s*(#{1,6}\s|>\s*|[-*+•]\s(\[[ xX]\])?)+", ""),
    (r"!?\[([^][]*)\]\([^()]*\)", r"\1"),
    (r"<?https?://(?:www\.)?([\w-]+(?:\.[\w-]+)*)(?:[^\s>]*[\w/])?>?", r"\1"),
    (r"</?(?:a|b|i|u|p|br|em|strong|code|pre|span|div|sub|sup|ul|ol|li|h\d)(?:\s+\w+=[^<>]*)?\s*/?>", " "),
    (r"^\s*\||\|\s*$", ""),
    (r"\s*\|\s*", ", "),
)
_ENGLISH = _rules(
    (r"\b(\d{4})-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])\b", _date),
    (
        r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?!:?\d)(?=(\s?[apAP]\.?[mM]\b)?)",
        lambda m: _in_pairs(m[1], m[2], "" if m[3] else "o'clock"),
    ),
    (rf"(?<![\w$€£¥+-])(?<!\d\.)(?:{'|'.join(_TELEPHONES)})(?![\w%]|[.,-]\d)", _telephone),
    (r"(?<![\w-])(\d{1,4})[-\u2013](?=[$€£¥]?\d{1,4}(?![\d-]))", r"\1 to "),
    (
        rf"({_BEFORE_A_YEAR} )(1[5-9])(\d\d)(?![\w%]|[.,]\d)",
        lambda m: m[1] + _in_pairs(m[2], m[3], "hundred"),
    ),
    (rf"([$€£¥])({_NUMBER})(?:\s(thousand|million|billion|trillion)\b|(bn|[kKmMB])\b)?", _money),
    (rf"({_NUMBER})\s?({'|'.join(sorted(_UNITS, key=len, reverse=True))})(?![\w/])", _measure),
    (r"(?:\b(1[5-9]|20(?!00))|['\u2019]|(?<=\b[Tt]he ))(\d)0'?s\b", _decade),
    (rf"(\d )?(?<![\w/.,])({'|'.join(_FRACTIONS)})(?![\w/]|[.,]\d)", _fraction),
    (r"(?<=\w)\^(?=-?\w)|(?<=\d)\*\*(?=\d)", " to the power of "),
    (r"(?<=\w) ([*<>]) (?=\w)|(?<=\d)([*<>])(?=\d)", lambda m: f" {_SIGNS[m[1] or m[2]]} "),
    (r"~\s?(?=\d)(?<!~~)", "about "),
    (r"(?<!\w)#(?=\d)|\bNo\. ?(?=\d)", "number "),
    (rf"\b({'|'.join(_MONTHS)})\.?(?= \d)", lambda m: _MONTHS[m[1]]),
    (r"\bDr\.(?= [A-Z])", "Doctor"),
    (r"\bSt\.(?= [A-Z])", "Saint"),
    (rf"\b({'|'.join(map(re.escape, _ABBREVIATIONS))})\.", lambda m: _ABBREVIATIONS[m[1]]),
    (r"\b([A-HJ-Z])\.(?= [A-Z])", r"\1"),  # An initial, after which a voice would end its sentence.
)
_LEFT_OVER = _rules(
    (r"[*`]+|~~", ""),
    (r"_+|[][\\]|(?<!\w)#+", " "),
    (r"\s+(?=[.,!?;:](\s|$))", ""),
)
