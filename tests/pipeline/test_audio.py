import gc
import io
import wave

import av.filter
import numpy as np
import pytest

from omni_pipeline import Audio, InvalidRequest
from omni_pipeline.media import audio
from tests.sounds import RECORDINGS, recorded, wav

TONE = Audio.from_samples(0.5 * np.sin(2 * np.pi * 440 * np.arange(22_050) / 22_050), 22_050)


def pitch(sound):
    return np.abs(np.fft.rfft(sound.samples)).argmax() / sound.seconds


@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "aac", "flac"])
def test_a_file_written_in_pieces_keeps_its_pitch_and_length(format):
    encoder = audio.Encoder(format)
    sound = audio.decode(encoder.write(TONE) + encoder.write(TONE) + encoder.finish(), 16_000, param="file")
    assert sound.seconds == pytest.approx(2, abs=0.1)
    assert pitch(sound) == pytest.approx(440, abs=2)


def test_mp3_files_that_are_joined_or_padded_are_read_as_players_read_them():
    mp3 = audio.encode(TONE, "mp3")
    assert audio.decode(mp3 + mp3 + bytes(2000), 16_000, param="file").seconds == pytest.approx(2, abs=0.2)


def test_a_change_of_speed_keeps_the_pitch():
    faster = audio.change_speed(TONE, 2)
    assert (faster.seconds, pitch(faster)) == pytest.approx((0.5, 440), rel=0.05)


def test_raw_pcm_is_16_bits_at_24_khz():
    assert len(audio.encode(TONE, "pcm")) == 2 * 24_000


@pytest.mark.parametrize(("width", "channels", "rate"), [(1, 1, 8000), (2, 2, 44_100), (4, 2, 96_000)])
def test_any_wav_is_mixed_down_and_resampled(width, channels, rate):
    samples = np.repeat(audio.resample(TONE, rate).samples, channels) * (2 ** (8 * width - 1) - 1)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes((samples + 128).astype("u1") if width == 1 else samples.astype(f"<i{width}"))
    assert pitch(audio.decode(file.getvalue(), 16_000, param="file")) == pytest.approx(440, abs=2)


@pytest.mark.parametrize(
    "data", [b"", b"not a sound", audio.encode(None, "wav"), audio.encode(TONE, "wav")[:20]]
)
def test_a_file_with_no_sound_is_refused(data):
    with pytest.raises(InvalidRequest, match=r"^upload: "):
        audio.decode(data, 16_000, param="upload")


def test_a_playlist_cannot_read_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(audio.encode(TONE, "wav"))
    with pytest.raises(InvalidRequest):
        audio.decode(b"ffconcat version 1.0\nfile private.wav\n", 16_000, param="file")


def test_audio_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(audio.decoding, "MAX_INPUT_SECONDS", 0.5)
    with pytest.raises(InvalidRequest, match="s long"):
        audio.decode(audio.encode(TONE, "flac"), 16_000, param="file")


@pytest.mark.parametrize("kind", RECORDINGS)
def test_any_recording_keeps_its_pitch_length_and_level(kind):
    sound = audio.decode(RECORDINGS[kind](TONE), 16_000, param="file")
    assert sound.seconds == pytest.approx(1, abs=0.06)
    assert pitch(sound) == pytest.approx(440, abs=2)
    assert 0.2 < sound.samples.std() < 0.37


def test_a_click_in_one_of_two_opposite_channels_silences_nothing_around_it():
    channels = np.outer(TONE.samples, [1, -1])
    channels[5000, 0] = 1
    sound = audio.decode(wav(channels, 22_050, 2), 22_050, param="file")
    assert np.flatnonzero(np.abs(sound.samples - TONE.samples) > 1e-3).tolist() == [5000]


def test_joined_files_may_differ_in_rate_and_channels():
    files = recorded(TONE, "mp3", "libmp3lame", 44_100, "stereo") + recorded(
        TONE, "mp3", "libmp3lame", 22_050
    )
    assert audio.decode(files, 16_000, param="file").seconds == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: audio.to_float_wav(Audio.from_samples([np.nan] * 100, 8000)), "not numbers"),
        (lambda: wav([0] * 100, 2**30), "sample rate"),
        (lambda: wav([0] * 150_000, 384_000, 8), "samples a second"),
        (
            lambda: recorded(TONE, "flac", "flac", 96_000, codec_options={"frame_size": "16"}),
            "next to no sound",
        ),
    ],
)
def test_a_file_that_no_recorder_makes_is_refused(make, words):
    with pytest.raises(InvalidRequest, match=words):
        audio.decode(make(), 16_000, param="file")


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "pcm"])
def test_a_stream_holds_back_little_of_what_was_written(format):
    sent = audio.Encoder(format).write(TONE)
    heard_s = len(sent) / 48_000 if format == "pcm" else audio.decode(sent, 8000, param="file").seconds
    assert heard_s > 0.75


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac"])
def test_encoding_no_sound_gives_a_playable_file(format):
    sound = audio.decode(audio.encode(None, format), 8000, param="file")
    assert sound.seconds < 0.25 and np.abs(sound.samples).max() < 1e-3


LONG_TONE = Audio.join([TONE] * 12)


def refused_before_decoding(file, **arguments):
    decoded = []
    with pytest.raises(InvalidRequest, match="s long"):
        audio.decode(file, 16_000, param="file", on_progress=decoded.append, **arguments)
    return not any(decoded)


@pytest.fixture
def every_step_is_reported(monkeypatch):
    monkeypatch.setattr(audio.decoding, "_PROGRESS_BYTES", 0)


@pytest.mark.parametrize("kind", ["ogg", "webm, live", "mp3", "m4a", "flac, piped", "wav, length 0"])
def test_a_long_recording_is_refused_from_its_packets(kind, monkeypatch, every_step_is_reported):
    file = RECORDINGS[kind](LONG_TONE)
    assert refused_before_decoding(file, earlier_s=audio.MAX_INPUT_SECONDS - 3)
    seconds = audio.decode(file, 16_000, param="file").seconds
    monkeypatch.setattr(audio.decoding, "MAX_INPUT_SECONDS", seconds + 0.001)
    assert audio.decode(file, 16_000, param="file").seconds == seconds


def with_false_durations(factor):
    """An MP4 whose header and packets all state `factor` times their real duration."""
    file = bytearray(recorded(LONG_TONE, "mp4", "aac", 16_000, use_editlist="0"))
    time_scale = file.rindex(b"mdhd") + 16
    file[time_scale : time_scale + 4] = round(16_000 / factor).to_bytes(4)
    return bytes(file)


def test_false_durations_neither_refuse_a_short_file_nor_admit_a_long_one(
    monkeypatch, every_step_is_reported
):
    monkeypatch.setattr(audio.decoding, "MAX_INPUT_SECONDS", 13)
    assert audio.decode(with_false_durations(1000), 16_000, param="file").seconds == pytest.approx(
        12, abs=0.2
    )
    monkeypatch.setattr(audio.decoding, "MAX_INPUT_SECONDS", 5)
    assert refused_before_decoding(with_false_durations(0.01))
    monkeypatch.setattr(audio.decoding, "MAX_INPUT_SECONDS", 11.5)
    assert not refused_before_decoding(with_false_durations(0.01))


def test_progress_adds_up_to_the_decoded_bytes_in_bounded_steps():
    reports = []
    sound = audio.decode(audio.encode(LONG_TONE, "flac"), 48_000, param="file", on_progress=reports.append)
    assert sum(reports) == len(sound.pcm) > 2 << 20
    assert max(reports) < 1.25 * (1 << 20)


@pytest.mark.parametrize("error", [ValueError("left"), OSError("left"), StopIteration(), KeyboardInterrupt()])
def test_what_the_progress_callback_raises_stops_decoding_and_comes_out_unchanged(error):
    file, reports = audio.encode(LONG_TONE, "wav"), []

    def stop(size):
        reports.append(size)
        raise error

    with pytest.raises(type(error)) as raised:
        audio.decode(file, 48_000, param="file", on_progress=stop)
    assert raised.value is error and len(reports) == 1
    assert audio.decode(file, 8000, param="file").seconds == pytest.approx(12)


def test_filters_leave_nothing_for_the_cycle_collector():
    def graphs():
        return sum(type(each) is av.filter.Graph for each in gc.get_objects())

    sound = Audio.from_samples(np.zeros(22_050, np.float32), 22_050)
    gc.collect()
    gc.disable()
    try:
        before = graphs()
        audio.decode(audio.encode(audio.change_speed(sound, 2), "wav"), 16_000, param="file")
        audio.resample(audio.reduce_noise(sound), 8000)
        audio.Encoder("pcm").write(sound)  # As for an answer that is cancelled.
        assert graphs() == before
    finally:
        gc.enable()
