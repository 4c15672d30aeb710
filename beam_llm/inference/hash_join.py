"""Side shuffles by hash. They carry hashes and stored replies, never rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton
from apache_beam.transforms.window import GlobalWindows

from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.checkpoint_entry import from_table
from beam_llm.inference.packing import Packed, Packer

Keyed = tuple[int, Any]
_BUFFER_BYTES = 32 << 20
_ENTRY_BYTES = 256
_RANGES_A_BUCKET = 8
_MAX_BUCKETS = 256


class HashJoin:
    """`bounds` is the side input of the ranges' bounds, whose number tells how large the table is."""

    def __init__(self, packer: Packer, bounds: AsSingleton) -> None:
        self._packer, self._bounds = packer, bounds

    def repeated_keys(self, ids: beam.PCollection) -> beam.PCollection:
        """From lists of (hash of a row's key,), a (hash, count) for each key that several rows have."""
        buckets = ids | "BucketKeys" >> self._bucket() | "GroupKeys" >> beam.GroupByKey()
        return buckets | "FindRepeatedKeys" >> beam.FlatMap(_find_repeats)

    def split_requests(self, groups: beam.PCollection) -> beam.PCollection:
        """From lists of (fingerprint, group), the first group of each fingerprint that is in several."""
        buckets = groups | "BucketRequests" >> self._bucket() | "GroupRequests" >> beam.GroupByKey()
        return buckets | "FindSplitRequests" >> beam.FlatMap(_find_splits)

    def stored_replies(
        self, wanted: beam.PCollection, checkpoint: Checkpoint, on_missing: Callable[[], None]
    ) -> beam.PCollection:
        """From lists of (fingerprint, range), each range's entries in the checkpoint.

        A worker that finds a fingerprint with none calls `on_missing`.
        """
        stored = (
            wanted.pipeline
            | "Start" >> beam.Impulse()
            | "ListCheckpoint" >> beam.FlatMap(_list_files, checkpoint)
            | "SpreadFiles" >> beam.Reshuffle()
            | "ReadCheckpoint" >> beam.FlatMap(_read_files, checkpoint)
            | "BucketStored" >> _bucket(self._packer, self._bounds, is_stored=True, extra_bytes=_reply_bytes)
        )
        return (
            (stored, wanted | "BucketWanted" >> self._bucket())
            | "StoredAndWanted" >> beam.Flatten()
            | "GroupFingerprints" >> beam.GroupByKey()
            | "MatchStored" >> beam.FlatMap(_match, self._packer, on_missing).with_output_types(Keyed)
        )

    def _bucket(self) -> beam.PTransform:
        return _bucket(self._packer, self._bounds)


def by_hash(entries: beam.PCollection, stored: beam.PCollection | None, packer: Packer) -> beam.PCollection:
    """Groups lists of tuples by the hash that they start with, for tables whose size is not known."""
    buckets = entries | "Bucket" >> _bucket(packer, None)
    if stored is not None:
        both = buckets, stored | "BucketStored" >> _bucket(packer, None, is_stored=True)
        buckets = both | "WithStored" >> beam.Flatten()
    return buckets | "GroupHashes" >> beam.GroupByKey()


def _bucket(
    packer: Packer,
    bounds: AsSingleton | None,
    is_stored: bool = False,
    extra_bytes: Callable[[Any], int] | None = None,
) -> beam.PTransform:
    return beam.ParDo(_Bucket(packer, is_stored, extra_bytes), bounds).with_output_types(Keyed)


def _reply_bytes(entry: Any) -> int:
    return len(entry[3] or "")


class _Bucket(beam.DoFn):
    """Deals tuples into buckets by the hash that they start with, many to an element."""

    def __init__(self, packer: Packer, is_stored: bool, extra_bytes: Callable[[Any], int] | None) -> None:
        self._packer, self._is_stored, self._extra_bytes = packer, is_stored, extra_bytes

    def start_bundle(self) -> None:
        self._buckets: dict[int, list[Any]] = defaultdict(list)
        self._bytes = 0

    def process(self, entries: Any, bounds: Any) -> Iterator[Any]:
        buckets = _MAX_BUCKETS if bounds is None else min(len(bounds) // _RANGES_A_BUCKET + 1, _MAX_BUCKETS)
        for entry in entries:
            self._buckets[entry[0][-1] % buckets].append(entry)
            self._bytes += _ENTRY_BYTES + (self._extra_bytes(entry) if self._extra_bytes else 0)
        if self._bytes >= _BUFFER_BYTES:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        buckets = self._buckets
        self.start_bundle()
        for number, entries in buckets.items():
            packed = self._packer.pack(entries, len(entries))
            yield GlobalWindows.windowed_value((number, (self._is_stored, packed)))


def unpacked(parts: Iterable[tuple[bool, Packed]], *, stored: bool = False) -> Iterator[Any]:
    """The items of those parts that are stored, as in the checkpoint, or of those that are not."""
    return (item for is_stored, packed in parts if is_stored == stored for item in packed.unpack())


def _find_repeats(bucket: Any) -> Iterator[Any]:
    return ((key.hex(), count) for (key,), count in Counter(unpacked(bucket[1])).items() if count > 1)


def _find_splits(bucket: Any) -> Iterable[Any]:
    first: dict[bytes, bytes] = {}
    split = set()
    for fingerprint, group in unpacked(bucket[1]):
        if (known := first.setdefault(fingerprint, group)) != group:
            first[fingerprint] = min(known, group)
            split.add(fingerprint)
    return [(fingerprint, first[fingerprint]) for fingerprint in split]


def _list_files(_: bytes, checkpoint: Checkpoint) -> Iterable[Any]:
    return checkpoint.earlier_files()


def _read_files(group: Any, checkpoint: Checkpoint) -> Iterable[Any]:
    return map(from_table, checkpoint.read(group))


def _match(bucket: Any, packer: Packer, on_missing: Callable[[], None]) -> Iterator[Any]:
    ranges = defaultdict(set)
    for fingerprint, number in unpacked(bucket[1]):
        ranges[fingerprint].add(number)
    found, missing = defaultdict(list), set(ranges)
    for entry in unpacked(bucket[1], stored=True):
        missing.discard(entry[0])
        for number in ranges.get(entry[0], ()):
            found[number].append(entry)
    if missing:
        on_missing()
    return ((number, (True, packer.pack(entries, len(entries)))) for number, entries in found.items())
