"""Compiling a graph's regions through the cache, several at a time."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omep.compilers.interface import Compiler, RunHandler
from omep.compilers.manifest import Manifest
from omep.errors import CompileError, CompilerKilledError, CompileTimeoutError, OmepError
from omep.graph.byte_layers import byte_layers
from omep.graph.fingerprint import fingerprint
from omep.graph.links import Links
from omep.graph.model import Graph, TensorType
from omep.hashing import digest
from omep.native.cache import Cache
from omep.native.cpu import usable_cores
from omep.native.loader import load_library
from omep.native.process import cancellation
from omep.options import Options
from omep.planning.dumping import dump_region
from omep.planning.plan_cache import build_identity
from omep.progress import progress
from omep.report import counted

_MANIFEST = "omep-manifest.json"
_MOST_WORKERS = 8


@dataclass(frozen=True)
class PlannedRegion:
    #: Positions in the whole graph.
    nodes: tuple[int, ...]
    graph: Graph
    manifest: Manifest
    folder: Path
    #: ``None`` if the plan was made without loading, for another CPU.
    library: ctypes.CDLL | None
    host_call: RunHandler | None
    compile_seconds: float
    cache_hit: bool
    key: str = ""


@dataclass(frozen=True)
class Failure:
    nodes: tuple[int, ...]
    #: What the compiler said.
    words: str
    seconds: float = 0.0


@dataclass(frozen=True)
class Job:
    nodes: tuple[int, ...]
    timeout: float
    #: The region's cache key, where a stored plan has it.
    key: str | None = None


@contextlib.contextmanager
def compiler_faults(compiler: Compiler) -> Iterator[None]:
    """A bug in a compiler is a failed compile like any other: the model must still run."""
    try:
        yield
    except (OmepError, OSError):
        raise
    except Exception as error:
        words = f"{type(error).__name__}: {error}"
        raise CompileError(f"internal error in the {compiler.name} compiler ({words})") from error


class RegionBuilder:
    def __init__(
        self,
        links: Links,
        types: Mapping[str, TensorType],
        compiler: Compiler,
        cache: Cache,
        options: Options,
        *,
        load: bool,
    ) -> None:
        self.links = links
        self.types = types
        self.options = options
        self._compiler = compiler
        self._identity = build_identity(cache, compiler)
        self._cache = cache
        self._load = load
        self._byte_layers = byte_layers(links)
        #: Whether a compiler was killed from outside, so that this attempt proves nothing.
        self.disturbed = False
        self._built: dict[tuple[int, ...], PlannedRegion] = {}

    def has_all(self, jobs: Sequence[Job]) -> bool:
        return all(job.key and self._cache.has("region", job.key) for job in jobs)

    def build(self, jobs: Sequence[Job], doing: str = "compiling") -> list[PlannedRegion | Failure]:
        """One result a job. With ``on_error=raise`` a failure is raised instead."""
        if self.has_all(jobs):
            return [self._attempt(job) for job in jobs]
        text = f"{doing} {counted(len(jobs), 'region')} with the {self._compiler.name} compiler"
        with progress(text, logged=True):
            workers = min(len(jobs), usable_cores(), _MOST_WORKERS)
            if workers == 1:
                return [self._attempt(job) for job in jobs]
            return self._in_parallel(jobs, workers)

    def _in_parallel(self, jobs: Sequence[Job], workers: int) -> list[PlannedRegion | Failure]:
        from concurrent.futures import ThreadPoolExecutor, as_completed

        stop = threading.Event()
        context = contextvars.copy_context()
        context.run(cancellation.set, stop)
        with ThreadPoolExecutor(workers, thread_name_prefix="omep-compile") as pool:
            try:
                futures = {
                    job: pool.submit(context.copy().run, self._attempt, job)
                    for job in sorted(jobs, key=lambda job: -len(job.nodes))
                }
                for future in as_completed(futures.values()):
                    future.result()
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
        return [futures[job].result() for job in jobs]

    def _attempt(self, job: Job) -> PlannedRegion | Failure:
        if job.nodes in self._built:
            return self._built[job.nodes]
        region = replace(self.links.cut(job.nodes, self.types), byte_layers=self._byte_layers)
        key = job.key or self._key(region)
        started = time.monotonic()
        try:
            self._built[job.nodes] = self._region(job, region, key)
        except CompileError as error:
            if self.options.on_error == "raise":
                raise
            self.disturbed |= isinstance(error, CompilerKilledError)
            return Failure(job.nodes, str(error), time.monotonic() - started)
        return self._built[job.nodes]

    def _key(self, region: Graph) -> str:
        identity = fingerprint(region, with_weights=self._compiler.embeds_weights)
        layers = [i for i, node in enumerate(region.nodes) if self._byte_layers & {*node.outputs}]
        surroundings = repr((region.is_inner, layers))
        return digest(self._compiler.name, self._identity, identity.key, surroundings)

    def _region(self, job: Job, region: Graph, key: str) -> PlannedRegion:
        started = time.monotonic()
        with self._cache.entry(
            "region", key, lambda f: self._compile(job, region, key, f)
        ) as entry:
            seconds = 0.0 if entry.hit else time.monotonic() - started
            manifest = Manifest.from_json(json.loads((entry.folder / _MANIFEST).read_bytes()))
            planned = PlannedRegion(
                job.nodes, region, manifest, entry.folder, None, None, seconds, entry.hit, key
            )
            if dump_dir := self.options.dump_dir:
                skipped = {_MANIFEST, manifest.library, *manifest.companions}
                dump_region(dump_dir, key, region, entry.folder, skipped)
            if not self._load:
                return planned
            library = load_library(entry.folder / manifest.library, in_place=bool(dump_dir))
            host_call = self._compiler.host_call(manifest, entry.folder)
            return replace(planned, library=library, host_call=host_call)

    def _compile(self, job: Job, region: Graph, key: str, folder: Path) -> None:
        self._recall_verdict(key, job.timeout)
        try:
            with compiler_faults(self._compiler):
                manifest = self._compiler.compile(region, folder, job.timeout)
        except CompileError as error:
            if not isinstance(error, CompilerKilledError):
                timeout = job.timeout if isinstance(error, CompileTimeoutError) else None
                self._cache.write_record("verdict", key, {"words": str(error), "timeout": timeout})
            if self.options.dump_dir:
                (folder / "error.txt").write_text(f"{error}\n", "utf-8", errors="replace")
                dump_region(self.options.dump_dir, key, region, folder, set())
            raise
        (folder / _MANIFEST).write_text(json.dumps(manifest.to_json()), "utf-8")

    def _recall_verdict(self, key: str, timeout: float) -> None:
        """Whoever asks for errors to be raised, or for a dump, gets a fresh attempt."""
        if self.options.on_error == "raise" or self.options.dump_dir:
            return
        verdict = self._cache.read_record("verdict", key)
        if verdict and (verdict["timeout"] is None or timeout <= verdict["timeout"]):
            raise CompileError(verdict["words"])
