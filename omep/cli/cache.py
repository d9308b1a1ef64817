"""Show or empty the cache of compiled code. Entries that are in use are kept."""

from __future__ import annotations

import argparse

from omep.cli import arguments
from omep.options import parse_options
from omep.report import format_table

HELP = "show or empty the cache of compiled code"
EXAMPLE = """omep cache
omep cache clear"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "path", "clear"), default="show")
    parser.add_argument("--all", action="store_true", help="clear the results of `omep tune` too")
    arguments.add_json(parser)
    arguments.add_provider_options(parser, "cache_dir")


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MB"


def run(args: argparse.Namespace) -> int:
    from omep.native.cache import open_cache

    cache = open_cache(parse_options(arguments.provider_options(args)).cache_dir)
    removed = []
    if args.action == "clear":
        doomed = (slot for slot in cache.slots() if args.all or slot.kind != "tuning")
        removed = [slot for slot in doomed if cache.remove(slot)]
    kinds: dict[str, dict[str, int]] = {}
    for slot in cache.slots():
        totals = kinds.setdefault(slot.kind, {"entries": 0, "bytes": 0})
        totals["entries"] += 1
        totals["bytes"] += slot.size
    size = sum(totals["bytes"] for totals in kinds.values())
    if args.json:
        facts = {"path": cache.root, "bytes": size, "limit_bytes": cache.limit, "kinds": kinds}
        arguments.print_json(facts | {"removed": len(removed)})
    elif args.action == "path":
        print(cache.root)
    else:
        if args.action == "clear":
            print(f"Freed {_size(sum(slot.size for slot in removed))}.")
        print(f"{cache.root}: {_size(size)} of at most {_size(cache.limit)}")
        rows = [(kind, str(t["entries"]), _size(t["bytes"])) for kind, t in sorted(kinds.items())]
        for block in (format_table(("kind", "entries", "size"), rows), cache.note):
            if block:
                print(f"\n{block}")
    return 0
