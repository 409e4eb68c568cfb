import wave
from pathlib import Path

RATE = 8000
STAGES = Path(__file__).parent / "stages.py"


def listener(class_name, **keys):
    return {
        "name": "listen",
        "engine": f"{STAGES}:{class_name}",
        "accepts": ["audio"],
        "input_sample_rate": RATE,
        **keys,
    }


def write_minutes(path, minutes):
    """An 8-bit WAV file in which each minute has its own level. Returns what `ReadsLevels` makes of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, wave.open(file, "wb") as sound:
        sound.setparams((1, 1, RATE, 0, "NONE", ""))
        for minute in range(minutes):
            sound.writeframesraw(bytes([128 + minute % 100]) * (60 * RATE))
    return "".join(f"{minute % 100} " for minute in range(minutes))
