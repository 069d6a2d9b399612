"""A speech model hears in our waveform what it hears in the reference's."""

import re
import subprocess

import pytest
import torch
import transformers

from patchwire import recipes
from tests.support.servers import tool
from tests.support.sounds import reference

TEXT = "Good morning everyone. Thank you very much for listening."


@pytest.mark.hub
def test_whisper_gives_the_spoken_words(client, tmp_path):
    speech, video = tmp_path / "speech.wav", tmp_path / "talk.mp4"
    subprocess.run([tool("espeak-ng"), "-v", "en-us", "-s", "150", "-w", speech, TEXT], check=True)
    pictures = "-f", "lavfi", "-i", "color=size=64x48:duration=6"
    subprocess.run(
        [tool("ffmpeg"), "-v", "error", *pictures, "-i", speech, "-ar", "48000", "-ac", "2", video], check=True
    )
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")

    def transcript(waveform):
        features = processor(waveform, sampling_rate=16000, return_tensors="pt").input_features
        with torch.inference_mode():
            tokens = whisper.generate(features, language="en", max_new_tokens=30)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    expected = transcript(reference(video.read_bytes()))
    assert re.findall(r"\w+", expected.lower()) == re.findall(r"\w+", TEXT.lower())
    for recipe in (recipes.audio(), recipes.frames(recipes.FrameSampling(2), audio=recipes.audio())):
        assert transcript(client.process(video, recipe)["waveform"]) == expected
