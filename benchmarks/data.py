"""Real inputs that need no data set download: prose, speech made from it, and photographs."""

import io
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly

SPEECH_RATE = 16000
_VOICES = ["en-us", "en-gb+f3", "en-gb-scotland", "en-us+f2", "en-029+m3"]
_STAMPS = Path("/usr/share/tuxpaint/stamps")
_PHOTO_KINDS = ["animals", "clothes", "food", "hobbies", "household", "plants", "sports", "town", "vehicles"]


def passages():
    """The Python language reference, in pieces of mixed length, so that a batch holds full and padded rows."""
    words = " ".join(topics[key] for key in sorted(topics)).split()
    words = [word for word in words if any(letter.isalpha() for letter in word)]
    random = np.random.default_rng(0)
    while True:
        start = random.integers(len(words) - 256)
        yield " ".join(words[start : start + random.integers(30, 256)])


def utterances():
    """Those passages as eSpeak NG reads them. Some end in silence within 30 s."""
    for index, text in enumerate(passages()):
        command = ["espeak-ng", "--stdout", "--stdin", "-v", _VOICES[index % len(_VOICES)]]
        wave = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        rate, levels = wavfile.read(io.BytesIO(wave))
        yield resample_poly(levels / 2**15, SPEECH_RATE, rate)


def photographs():
    """Tux Paint's cut-out photographs of animals and objects, each once, centred on white."""
    files = sorted(file for kind in _PHOTO_KINDS for file in (_STAMPS / kind).rglob("*.png"))
    files = [file for file in files if "cartoon" not in file.parts and "mirror" not in file.stem]
    for index in np.random.default_rng(0).permutation(len(files)):
        stamp = Image.open(files[index]).convert("RGBA")
        side = round(1.2 * max(stamp.size))
        picture = Image.new("RGB", (side, side), "white")
        picture.paste(stamp, ((side - stamp.width) // 2, (side - stamp.height) // 2), stamp)
        yield picture
