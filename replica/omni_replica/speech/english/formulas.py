"""The structure of a formula: its groups, powers and functions."""

import re

from omni_replica.speech.rules import Rules, after, before
from omni_replica.speech.signs import FACTORIAL, MINUS, OPERATOR, OVER, TIMES

_FUNCTIONS = {
    "sin": "sine",
    "cos": "cosine",
    "tan": "tangent",
    "ln": "natural log",
    "sqrt": "the square root",
}
_BIG_OPERATORS = {"∑": "sum", "∏": "product", "∫": "integral"}
_GROUP = r"\((?>(?:[^()]|\([^()]*\))*)\)"
_LIMIT = rf"({_GROUP}|{MINUS}?[\w.∞]+)"
_FUNCTION = r"(?<![\w'])[fghpPO](?: ?\N{PRIME} ?)?$|\b(?:log|sine|cosine|tangent|square root|exp) ?$"
_BINDS_TIGHTLY = f"[{TIMES}÷^√{OVER}{MINUS}]"


def _bounds(match: re.Match[str]) -> str:
    low, high = (_bare(limit or "") for limit in match.groups()[1:])
    return f"the {_BIG_OPERATORS[match[1]]} {f'from {low} to {high}' if high else f'over {low}'} of "


def _bare(group: str) -> str:
    return group[1:-1] if group.startswith("(") else group


def _group(match: re.Match[str]) -> str:
    """Parentheses make no sound, so those that change a result are put into words."""
    content = _GROUPS(match[0][1:-1])
    if before(match, _FUNCTION):
        return f" of {content}," if " " in content else f" of {content} "
    is_a_sum = re.search(rf"\S ?[+±{MINUS}] ?\S", content) and "=" not in content
    if before(match, r"(?:[\d)]|\b[b-z])$"):  # A factor, but not the aside in "50 (20 + 30)".
        if is_a_sum:
            return f" {TIMES} the quantity {content}, "
        if re.fullmatch(rf"{MINUS}? ?[\d.]+", content) and re.search(OPERATOR, match.string):
            return f" {TIMES} {content} "
    is_a_term = before(match, rf"{_BINDS_TIGHTLY} ?$") or after(match, rf" ?{_BINDS_TIGHTLY}|\(| factorial")
    is_an_inner_product = re.search(f"[{TIMES}÷{OVER}]", content) and before(match, f"[÷^√{OVER}] ?$")
    is_a_base = after(match, r"\^") and not content.isalnum()
    if (is_a_term and is_a_sum) or is_an_inner_product or is_a_base:
        return f" the quantity {content}, "
    return f"({content})"


_GROUPS = Rules((rf"\((?>(?:[^()]|{_GROUP})*)\)", _group))
_POWERS = Rules(
    (r"(?<=[\w),]) ?\^ ?2(?![\d]|\.\d)", " squared "),
    (r"(?<=[\w),]) ?\^ ?3(?![\d]|\.\d)", " cubed "),
    (rf"(?<=[\w),]) ?\^ ?(?=[\w({MINUS}+∞])", " to the power of "),
)
_STRUCTURE = Rules(
    (r"(?<=\d)(?:a[bcx]|b[cx]|xy|yz|xz)\b", lambda product: f" {' '.join(product[0])}"),
    # The variable is a capital, so that no engine takes it for the article.
    (rf"(?<=[=+÷^√{MINUS}{TIMES}{OVER}]) ?a\b(?! [a-z]{{2}})", " A"),
    (rf"(?<![\w'])a(?= ?{OPERATOR}|_)|(?<=\d )a(?= [b-z]\b|\))", "A"),
    (rf"([∑∏∫])_{_LIMIT}(?:\^{_LIMIT})?", _bounds),
    (r"\blim_\(([^()→]*)→([^()]*)\)", r"the limit as \1 approaches \2 of "),
    (r"\blog_(\w+)", r"log base \1 of "),
    (r"\b(sin|cos|tan|ln|sqrt)(?=[(^]| [(\u03b1-\u03c9]| [b-z]\b)", lambda name: _FUNCTIONS[name[1]]),
    (r"(?<=\b[^\W\d])_(?=\(|\d|\w\b)", " sub "),
    (rf"(?:(?<=[\d)])|(?<=\b[nkr]))!(?= ?{OPERATOR}| ?\(|\))|(?<={OVER}\w)!", " factorial "),
    (FACTORIAL, " factorial "),
    # A table's bars have a space on the inside, or the next cell right after them.
    (r"(?<![\w|])\|(?! )((?:(?![A-Za-z]{3})[^|])+)(?<! )\|(?=[ =,.)]|$)", r"the absolute value of \1,"),
    (r"\bmc(?=\^2)", "m c"),
)


def read_formulas(text: str) -> str:
    return _POWERS(_GROUPS(_STRUCTURE(text)))
