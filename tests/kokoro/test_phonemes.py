"""The phonemes that Kokoro is given."""

# ruff: noqa: RUF001

import json

import pytest

from omni_replica.engines.kokoro.phonemes import ESPEAK_VOICES, Phonemizer, split
from omni_runtime import hub
from tests.kokoro.files import MODEL


@pytest.fixture(scope="module")
def phonemize():
    phonemizer = Phonemizer()
    return lambda words, letter: phonemizer(words, ESPEAK_VOICES[letter])


@pytest.mark.parametrize(
    ("letter", "words", "expected"),
    [
        ("a", "house boy day time home", "hˈWs bˈY dˈA tˈIm hˈOm"),
        ("a", "church judge water nation", "ʧˈɜɹʧ ʤˈʌʤ wˈɔTəɹ nˈAʃən"),
        ("b", "home bath hair happy", "hˈQm bˈɑːθ hˈɛː hˈapi"),
    ],
)
def test_english_words_are_spelt_as_in_the_dictionary_that_kokoro_was_trained_with(
    phonemize, letter, words, expected
):
    assert [phonemize(word, letter) for word in words.split()] == expected.split()


def test_marks_are_kept_but_not_a_decimal_point(phonemize):
    said = phonemize("Wait... six (two), 3.5—go!", "a")
    assert said == "wˈAt... sˈɪks (tˈu), θɹˈi pYnt fˈIv—ɡˈO!"


@pytest.mark.parametrize(
    ("letter", "words"),
    [
        ("a", "The quick button jumped over a loch, measuring thirty-three azure curiosities."),
        ("b", "The quick button jumped over a loch, measuring thirty-three azure curiosities."),
        ("e", "El niño llegó ayer, y jugó mucho con el perro."),
        ("f", "Un bon vin blanc, aujourd'hui, pour une jeune fille."),
        ("h", "नमस्ते, आप कैसे हैं"),
        ("i", "Gli gnocchi e la pizza, oggi a mezzogiorno."),
        ("p", "Não tenho filhos, mas o coração é grande."),
    ],
)
def test_the_model_knows_every_phoneme_of_each_language(phonemize, letter, words):
    vocabulary = json.loads(hub.fetch(MODEL, "tokenizer.json").read_bytes())["model"]["vocab"]
    said = phonemize(words, letter)
    assert len(said) > len(words) / 2
    assert set(said) - set(vocabulary) <= {"-"}  # eSpeak's mark for a join, which misaki also drops.


@pytest.mark.parametrize(
    ("phonemes", "pieces"),
    [
        ("abc de, fg hij", ["abc de,", "fg hij"]),
        ("a, bcd efg hij", ["a, bcd efg", "hij"]),
        ("abcdefghijkl", ["abcdefghij", "kl"]),
        ("", []),
    ],
)
def test_a_long_input_is_cut_at_the_best_place_and_nothing_is_lost(phonemes, pieces):
    assert split(phonemes, 10) == pieces
