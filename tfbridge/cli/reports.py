"""Formatting the tools' reports as lines of text for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

Report = dict[str, Any]

_MAX_NAMES = 8


def written(report: Report) -> Iterator[str]:
    """Yield the lines for a report of a tool that writes shards."""
    files = report["files"]
    names = files[0] if len(files) == 1 else f"{len(files)} files, {files[0]} to {files[-1]}"
    yield f"Wrote {report['records']:,} records to {names}"
    if report.get("dropped"):
        yield f"Left out the last {report['dropped']:,}"
    if repeats := report.get("repeated_headers"):
        yield f"Left out {repeats:,} row(s) that equal the header"
    if "classes" in report:
        yield from _image_folder(report)
    if lossy := report.get("lossy"):
        counts = {
            name.replace("_", " "): count for name, count in report["images"].items() if count
        }
        resized = counts.pop("resized", 0)
        kept = f"{sum(counts.values()):,} kept" + (f" ({_tally(counts)})" if counts else "")
        size = f"a short side of {lossy['short_side']:,} at quality {lossy['quality']}"
        yield f"JPEGs: {resized:,} resized to {size}, {kept}"
        yield "This is lossy: the detail cannot be restored, so keep the originals."
        if report.get("scaled"):
            yield f"Scaled with them: {', '.join(report['scaled'])}"
        if report.get("metadata"):
            yield f"Copied {len(report['metadata'])} file(s) of TFDS metadata"
    elif outcomes := report.get("images"):
        counts = {name.replace("_", " "): count for name, count in outcomes.items() if count}
        kept = sum(outcomes.values()) - outcomes["rewritten"]
        counts.pop("rewritten", None)
        reasons = f" ({_tally(counts)})" if kept else ""
        yield f"JPEGs: {outcomes['rewritten']:,} given restart markers, {kept:,} kept{reasons}"


def _image_folder(report: Report) -> Iterator[str]:
    yield (
        f"{len(report['classes']):,} classes, labelled from 1; {report['converted']:,} images "
        f"converted to JPEG; {report['passed_over']:,} other files passed over"
    )
    yield from (f"Left out {problem}" for problem in report["unreadable"])
    if unmatched := report["unmatched_boxes"]:
        yield f"Left out {unmatched:,} box(es) for images that are not here"
    rotated = report["rotated"]
    if rotated and report["exif"] == "apply":
        yield f"Turned {rotated:,} image(s) upright, as their EXIF data says"
    elif rotated:
        yield f"{rotated:,} image(s) have an EXIF rotation; --exif apply stores them upright"


def windowed(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `write_windows`."""
    yield from written(report)
    shares = (
        f"{_share(report['dropped_share'])} dropped, {_share(report['repeated_share'])} repeated"
    )
    yield f"Tokens: {report['tokens']:,} read, {report['tokens_written']:,} written; {shares}"
    yield f"Ids: {report['min_id']:,} to {report['max_id']:,}"
    if report["split"]:
        yield f"Read the split {report['split']!r}; --split names another"
    if report["documents"]:
        marks = [f"{key}={report[key]}" for key in ("bos_id", "eos_id") if report[key] is not None]
        yield "; ".join([f"Documents: {report['documents']:,}", *marks])
    if report["null_documents"]:
        yield f"Left out {report['null_documents']:,} null document(s)"
    if report["mended_documents"]:
        yield f"In {report['mended_documents']:,} document(s), half a surrogate pair became U+FFFD"
    if report["sample"] is not None:
        yield f"Starts with: {report['sample']!r}"


def converted(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `write_records`."""
    yield from written(report)
    if empty := report.get("empty_rows"):
        yield f"Left out {empty:,} row(s) that hold nothing but delimiters"
    yield ""
    yield from f"features = {report['spec']}".split("\n")


def _share(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def optimized(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `optimize_images`."""
    yield from written(report)
    before, after = report["bytes_before"], report["bytes_after"]
    yield f"Size:  {after:,} bytes, {after / before - 1:+.1%}"
    for place in report["damaged_images"]:
        yield f"Kept a damaged JPEG in {place['path']}: record {place['record']}"


def verified(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `verify_records`."""
    unchecked = report.get("unchecked", [])
    yield from (problem["message"] for problem in report["damage"] + unchecked)
    yield from _passed_over(report)
    found = [f"{len(report['damage']):,} damaged place(s)"] * bool(report["damage"])
    found += [f"{len(unchecked):,} file(s) not checked"] * bool(unchecked)
    outcome = ", ".join(found) or "no damage"
    yield f"{report['files']:,} file(s), {report['records']:,} intact records, {outcome}"


def _passed_over(report: Report) -> Iterator[str]:
    """Yield a line with the names of what was passed over, the rarest kinds first."""
    if not (paths := report.get("passed_over")):
        return
    names = [path.rstrip("/").rpartition("/")[2] for path in paths]
    counts = Counter(name.rpartition(".")[2] for name in names)
    names = sorted(dict.fromkeys(names), key=lambda name: counts[name.rpartition(".")[2]])
    more = " and others, which --json lists" if len(names) > _MAX_NAMES else ""
    yield f"Passed over {len(paths):,}: {', '.join(names[:_MAX_NAMES])}{more}"


def indexed(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `build_indexes`."""
    found = f"{report['records']:,} records of {report['files']:,} file(s)"
    found = f"{report['steps']:,} steps in {found}" if "steps" in report else found
    yield f"Indexed {found} in {report['index_dir']}"
    if texts := report["text_indexes"]:
        yield f"Wrote {len(texts):,} text index(es), such as {texts[0]}"


def inspected(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `inspect_records`, and for its `contact_sheet` if any."""
    files, sizes, sampled = report["files"], report["record_bytes"], report["sampled"]
    counts = [file["records"] for file in files]
    compressions = Counter(file["compression"] or "uncompressed" for file in files)
    yield f"Files:    {len(files):,} ({_tally(compressions)}), {report['bytes']:,} bytes"
    yield f"Records:  {report['records']:,}, {_range(min(counts), max(counts))} in a file"
    yield f"Payloads: {_range(sizes['min'], sizes['max'])} bytes, {sizes['mean']:,} on average"
    yield f"Sampled:  {sampled:,} ({_tally(report['kinds'])})"
    yield from _passed_over(report)
    for title, key in ("Feature", "features"), ("Feature list", "feature_lists"):
        if report[key]:
            rows = [_feature_row(name, summary) for name, summary in report[key].items()]
            yield ""
            yield from _table([[title, "Type", "Values", "Present in"], *rows])
    yield ""
    if sampled < report["records"]:
        yield "# From a sample. --sample 0 reads every record."
    yield from f"features = {report['spec']}".split("\n")
    if sheet := report.get("contact_sheet"):
        yield ""
        yield f"Wrote {len(sheet['records'])} images of {sheet['image_key']} to {sheet['path']}"


def benched(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `bench_records`."""
    source = "drawn for this run" if report["generated"] else f"in {report['files']:,} file(s)"
    yield f"Data:     {report['records']:,} records of {report['record_bytes']:,} bytes, {source}"
    yield (
        f"Workload: {report['workload']}, batches of {report['batch_size']:,}, shuffle "
        f"{report['shuffle']}, {report['cores']} core(s)"
    )
    yield ""
    rows = [
        [own["stage"], *_speeds(own), f"{own['share']:4.0%} {_bar(own['share'])}"]
        for own in report["stages"]
    ]
    title = f"Stage ({report['backend']}, 1 thread)"
    yield from _table([[title, "Records/s", "MB/s", "Share of the time"], *rows], (1, 2))
    yield ""
    yield f"The bottleneck is {report['bottleneck']}. {report['advice']}"
    yield ""
    fastest = max(own["records_per_second"] for own in report["sweep"])
    rows = [
        [
            *(str(own[key]) for key in ("backend", "num_workers", "num_threads")),
            *_speeds(own),
            f"failed: {own['error']}"
            if own["error"]
            else _bar(own["records_per_second"] / fastest),
        ]
        for own in report["sweep"]
    ]
    yield from _table(
        [["Backend", "Workers", "Threads", "Records/s", "MB/s", ""], *rows], (1, 2, 3, 4)
    )
    best = report["best"]
    yield ""
    yield f"For {best['records_per_second']:,.0f} records/s, use:"
    yield from (f"    {line}" for line in report["code"])
    if report["chart"]:
        yield f"Wrote {report['chart']}"


def compiled(report: Report) -> Iterator[str]:
    """Yield the line for a report of `compile_kernels`."""
    yield f"The kernels for {report['processor']} are in {report['directory']}"


def _speeds(own: Report) -> list[str]:
    return [f"{own['records_per_second']:,.0f}", f"{own['mb_per_second']:,.1f}"]


def _bar(fraction: float) -> str:
    return "#" * round(30 * fraction)


def escaped(line: str) -> str:
    """Return a line with each unprintable character replaced by its backslash escape.

    Data must not move the cursor, colour the terminal or reverse the text.
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def _feature_row(name: str, summary: Report) -> list[str]:
    kind = " or ".join(summary["dtypes"]) or "unset"
    kind += f" ({', '.join(summary['images'])})" if summary["images"] else ""
    lengths = _range(summary["min_length"] or 0, summary["max_length"] or 0)
    return [escaped(name), kind, lengths, f"{summary['present']:,}"]


def _table(rows: list[list[str]], numeric: Container[int] = ()) -> Iterator[str]:
    """Return the rows as aligned lines. Columns whose index is in `numeric` align right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    formats = [f"{'>' if n in numeric else '<'}{width}" for n, width in enumerate(widths)]
    return ("  ".join(map(format, row, formats)).rstrip() for row in rows)


def _range(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"
