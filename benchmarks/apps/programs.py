"""Run one with `python benchmarks/apps/programs.py NAME`. It prints its times and its result."""

import itertools
import json
import re
import statistics
import sys
import time

SENTENCE = "The harbour lights came on one by one as the last ferry of the day turned for home."


def rapidocr():
    """Reads eight lines of text from an image."""
    import numpy as np
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (960, 640), "white")
    words = SENTENCE.split()
    for line in range(8):
        text = " ".join(words[line : line + 8])
        ImageDraw.Draw(page).text((40, 40 + 70 * line), text, "black", ImageFont.load_default(36))
    engine = RapidOCR()
    return lambda: list(engine(np.asarray(page)).txts)


def piper():
    """Speaks one sentence, without the model's random noise."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    voice = PiperVoice.load(model, config)
    quiet = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [
        x for c in voice.synthesize(SENTENCE, quiet) for x in c.audio_float_array[::50].tolist()
    ]


def _embedder(passages):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name)
    return lambda: [x for vector in model.embed(passages) for x in vector.tolist()]


def fastembed():
    """Embeds 32 passages with MiniLM."""
    return _embedder([f"{number}. " + SENTENCE * (1 + number % 4) for number in range(32)])


def fastembed_mixed():
    """The same, with lengths spread evenly from 16 tokens to 128, in no order."""
    words = itertools.cycle(re.findall("[a-z]+", SENTENCE.lower()))
    # Each of these words is one token, and the tokenizer adds two.
    counts = [14 + 112 * (13 * number % 32) // 31 for number in range(32)]
    return _embedder([" ".join(itertools.islice(words, count)) for count in counts])


PROGRAMS = {program.__name__: program for program in (rapidocr, piper, fastembed, fastembed_mixed)}


def main():
    started = time.perf_counter()
    call = PROGRAMS[sys.argv[1]]()
    result = call()
    first = time.perf_counter() - started
    times = []
    for _ in range(int(sys.argv[2]) if sys.argv[2:] else 5):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    print(json.dumps({"first": first, "call": statistics.median(times), "result": result}))


if __name__ == "__main__":
    main()
