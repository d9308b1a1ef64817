"""Continues a prompt with a compiled folder, where only onnxruntime-genai is installed.

omep compile smollm2 -o smollm2-compiled
python generate.py libomep.so smollm2-compiled "The capital of France is"
"""

import sys
from pathlib import Path

import onnxruntime_genai as og

PROVIDER = "OnnxMlirProvider"
NEW_TOKENS = 20


def open_model(library: Path, folder: Path) -> og.Model:
    og.register_execution_provider_library(PROVIDER, str(library.absolute()))
    config = og.Config(str(folder))  # It names the provider already.
    config.set_provider_option(PROVIDER, "trust_compiled_model", "1")
    return og.Model(config)


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit("usage: python generate.py LIBRARY FOLDER PROMPT")
    model = open_model(Path(sys.argv[1]), Path(sys.argv[2]))
    tokenizer = og.Tokenizer(model)
    prompt = tokenizer.encode(sys.argv[3])
    settings = og.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + NEW_TOKENS, min_length=0, do_sample=False)
    generator = og.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    print(tokenizer.decode(generator.get_sequence(0)))


if __name__ == "__main__":
    main()
