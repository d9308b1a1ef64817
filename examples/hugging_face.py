"""Hugging Face models under torch.compile: generate(), encode(), a cross-encoder and whisper.

Each recipe compiles what the library's own method calls, and then warms it up. Nothing is compiled
after that, whatever the lengths are. Load every model first: a new class makes torch compile again.

    pip install transformers sentence-transformers
    python examples/hugging_face.py chat "What is a compiler?"
    python examples/hugging_face.py embed "A cat sleeps." "The kitten naps."
    python examples/hugging_face.py rank "Who wrote Emma?" "Jane Austen did." "Paris is a city."
    python examples/hugging_face.py transcribe speech.wav
"""

import argparse
import wave

import numpy as np
import torch
import transformers

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
SAMPLE_RATE = 16_000


def compile_forward(module, backend):
    """``generate`` and its like never call the wrapper that ``torch.compile(module)`` returns."""
    # Floats, such as a norm's epsilon, would turn dynamic too, at the cost of a second trace.
    torch._dynamo.config.specialize_float = True
    module.forward = torch.compile(module.forward, backend=backend, dynamic=True)


def compile_generator(model, backend="omep"):
    """For one prompt at a time. To serve batches too, warm up with a padded batch as well."""
    compile_forward(model, backend)
    # torch would tie the length to any other size that happens to equal it, such as 8 heads.
    prompt = torch.ones(1, 37, dtype=torch.long)
    model.generate(prompt, attention_mask=prompt, min_new_tokens=3, max_new_tokens=3)


def compile_embedder(model, backend="omep"):
    """For a ``SentenceTransformer``. torch compiles a batch of one apart from the larger ones."""
    compile_forward(model[0].auto_model, backend)
    for batch in (["one text"], ["two texts", "of other lengths"]):
        model.encode(batch)


def compile_ranker(model, backend="omep"):
    """For a ``CrossEncoder``."""
    compile_forward(model.model, backend)
    for batch in ([("one", "pair")], [("two", "pairs"), ("of other", "lengths")]):
        model.predict(batch)


def compile_whisper(model, backend="omep", **how):
    """``how`` is what ``generate`` will be passed, such as the language."""
    compile_forward(model.get_encoder(), backend)
    compile_forward(model, backend)
    silence = torch.zeros(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    model.generate(silence.to(model.dtype), min_new_tokens=5, max_new_tokens=5, **how)


def chat(questions):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT)
    compile_generator(model)
    for question in questions:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=128)
        print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def embed(texts):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(EMBEDDER, device="cpu")
    compile_embedder(model)
    embeddings = model.encode(texts)
    print(model.similarity(embeddings, embeddings))


def rank(texts):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(RANKER, device="cpu")
    compile_ranker(model)
    for hit in model.rank(texts[0], texts[1:], return_documents=True):
        print(f"{hit['score']:6.2f}  {hit['text']}")


def transcribe(paths):
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    compile_whisper(model, language="en")
    for path in paths:
        with wave.open(path) as file:
            if file.getparams()[:3] != (1, 2, SAMPLE_RATE):
                raise SystemExit(f"{path} must have one channel of 16 bits at {SAMPLE_RATE} Hz.")
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        features = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        tokens = model.generate(features["input_features"], language="en")
        print(processor.decode(tokens[0], skip_special_tokens=True))


def main():
    tasks = {task.__name__: task for task in (chat, embed, rank, transcribe)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("inputs", nargs="+")
    arguments = parser.parse_args()
    tasks[arguments.task](arguments.inputs)


if __name__ == "__main__":
    main()
