"""A double of docker and podman. It logs its arguments, and runs the entry point unconfined."""

import csv
import json
import os
import sys
from pathlib import Path

arguments = sys.argv[1:]
with Path(os.environ["DOUBLE_LOG"]).with_suffix(".engine").open("a") as log:
    print(json.dumps(arguments), file=log)
if arguments[0] == "run":
    image = next(i for i, word in enumerate(arguments) if i and not word.startswith("-"))
    flags = dict(word.partition("=")[::2] for word in arguments[1:image])
    print("Pulling the image of the double", flush=True)
    if "--mount" in flags:
        mount = dict(field.split("=", 1) for field in next(csv.reader([flags["--mount"]])))
        assert mount["target"] == flags["--workdir"]
        os.chdir(mount["source"])
    if not (entry := flags.get("--entrypoint", os.environ.get("DOUBLE_ENTRY_POINT"))):
        sys.exit("the image has no entry point")
    program = Path(os.environ["DOUBLE_IMAGE"]) / entry
    os.execv(program, [program, *arguments[image + 1 :]])
