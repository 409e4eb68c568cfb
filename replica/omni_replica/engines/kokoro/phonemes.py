"""Words as Kokoro's phonemes.

Kokoro was trained on the alphabet of its author's library, misaki. That is IPA, but with one letter for each
diphthong and affricate. Its English has fewer vowels than eSpeak's, and American English has no length marks.
"""

# ruff: noqa: RUF001

import re
import threading

from omni_replica.speech.rules import Rules

ESPEAK_VOICES = {"a": "en-us", "b": "en-gb-x-rp", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-br"}
"""By the first letter of a Kokoro voice's name. Japanese and Chinese need other phonemes than eSpeak's."""

# Kokoro takes its pauses and its intonation from these marks, and eSpeak would drop some of them.
_MARKS = re.compile(r"""(\s*(?:[.,;:!?…]+(?=["”')]*(?:\s|$))|[—()])["”']*\s*)""")

_ONE_LETTER = Rules(
    *(("aɪ", "I"), ("aʊ", "W"), ("eɪ", "A"), ("oʊ", "O"), ("əʊ", "Q"), ("ɔɪ", "Y")),
    *(("dʒ", "ʤ"), ("tʃ", "ʧ")),
    ("c\u0327", "ç"),  # Piper takes it apart.
)
_ENGLISH = Rules(
    ("ˌ?(.)\u0329", r"ᵊ\1"),  # A consonant that is a syllable, as in "button".
    ("ʔᵊ?", "t"),
    (r"(?<=[bdfɡkpstvzʃʒʤʧθmnɾ])ə(?=l[zd]?\b)", "ᵊ"),
    *(("ɚɹ?", "əɹ"), ("r", "ɹ"), ("[xç]", "k"), ("ɬ", "l"), ("[ʲ\u0303]", "")),
    (r"(?<=\w)ɐ|ɐ(?=\w)", "ə"),  # Only the word "a" keeps it.
)
_AMERICAN = Rules(
    *(("ɜːɹ?", "ɜɹ"), ("ɪə", "iə"), ("ː", ""), ("e", "A"), ("o", "ɔ")),
    ("ɾ", "T"),
    (r"ᵻ(?![dz]\b)", "ə"),
)
_BRITISH = Rules(
    *(("eə", "ɛː"), ("iə", "ɪə"), ("e", "A"), ("o", "ɔ"), (r"ɪ\b", "i"), ("æ", "a")),
    (r"(?<=[fkpstvzʃʒ])ə(?=n[dstz]{0,2}\b)", "ᵊ"),
)
_OTHER_LANGUAGES = Rules(("dz", "ʣ"), ("ts", "ʦ"), ("ss", "S"))
_RULES = {"en-us": (_ENGLISH, _AMERICAN), "en-gb-x-rp": (_ENGLISH, _BRITISH)}


class Phonemizer:
    def __init__(self) -> None:
        from piper.phonemize_espeak import EspeakPhonemizer

        self._espeak = EspeakPhonemizer()
        self._lock = threading.Lock()  # eSpeak has one voice and one buffer for the whole process.

    def __call__(self, words: str, espeak_voice: str) -> str:
        pieces = _MARKS.split(words)
        pieces[::2] = [self._phrase(phrase, espeak_voice) for phrase in pieces[::2]]
        return "".join(pieces).strip()

    def _phrase(self, phrase: str, espeak_voice: str) -> str:
        with self._lock:
            sentences = self._espeak.phonemize(espeak_voice, phrase)
        phonemes = _ONE_LETTER(" ".join(map("".join, sentences)))
        for rules in _RULES.get(espeak_voice, (_OTHER_LANGUAGES,)):
            phonemes = rules(phonemes)
        return phonemes


def split(phonemes: str, most: int) -> list[str]:
    """Pieces of at most `most` phonemes, cut after a mark if there is one, or else between words."""
    pieces = []
    while len(phonemes) > most:
        start = phonemes[: most + 1]
        after_a_mark = max(start.rfind(f"{mark} ", most // 2) for mark in ".,;:!?") + 1
        end = after_a_mark or max(start.rfind(" "), 0) or most
        pieces.append(phonemes[:end])
        phonemes = phonemes[end:].lstrip()
    return [*pieces, phonemes] if phonemes else pieces
