import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_replica.engines.speakable import speakable


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Great job 🎉👍🏽! ❤️", "Great job!"),
        ("## **Bold**, _slanted_ and `code`\n", "Bold, slanted and code"),
        ("> - [x] Read [the docs](https://example.com/a_b)", "Read the docs"),
        ("See https://www.example.com/a?b=1.", "See example.com."),
        ("| Name | Age |\n", "Name, Age"),
        ("```python\n", ""),
        ("<b>You</b> &amp; I like C#", "You & I like C#"),
        ("$3.50, £1, €0.01 or $1,000.", "3 dollars and 50 cents, 1 pound, 1 cent or 1,000 dollars."),
        ("From $5 million to $2.5bn", "From 5 million dollars to 2.5 billion dollars"),
        ("~5-10 km at 60 mph, 1 kg", "about 5 to 10 kilometers at 60 miles per hour, 1 kilogram"),
        ("In 1905 it cost $1999, as in the 1990s", "In 19 oh 5 it cost 1999 dollars, as in the 19 nineties"),
        ("On 2024-12-22 at 9:00, or 10:00 pm", "On December 22nd, 2024 at 9 o'clock, or 10 pm"),
        ("Call 555-1234 about version 3.11", "Call 5 5 5, 1 2 3 4 about version 3.11"),
        ("(212) 555-0100 or 1-800-555-0199.", "2 1 2, 5 5 5, 0 1 0 0 or 1, 8 0 0, 5 5 5, 0 1 9 9."),
        ("On +44 20 7946 0958", "On plus 4 4, 2 0, 7 9 4 6, 0 9 5 8"),
        ("Seats 500-1000, at +15 each", "Seats 500 to 1000, at +15 each"),
        ("2 * 3 > 5", "2 times 3 is greater than 5"),
        ("4**2 or 2^8", "4 to the power of 2 or 2 to the power of 8"),
        ("3/4 or 1 1/2 on 1/2/2024, 24/7", "three quarters or 1 and one half on 1/2/2024, 24/7"),
        ("Jan. 5, in the 80s or '90s, for 30s", "January 5, in the eighties or nineties, for 30s"),
        ("Dr. J. Lee vs. Mr. Day, e.g. at No. 5", "Doctor J Lee versus Mister Day, for example at number 5"),
    ],
)
def test_english_is_read_as_a_person_would(written, said):
    assert speakable(written, "en-us") == said


def test_another_language_only_loses_its_markup():
    assert speakable("**Dr. Müller** zahlt 5 € für 3 kg 🙂", "de") == "Dr. Müller zahlt 5 € für 3 kg"


@settings(deadline=None, max_examples=50)
@given(st.lists(st.sampled_from([*"[]$1.0:-*& \0\u0663", "&#91;", "km", "19", "Dr."])).map("".join))
def test_no_text_becomes_raw_phonemes(text):
    assert {"[", "\0"}.isdisjoint(speakable(text, "en"))
