"""Formatting the tools' reports as lines of text for a terminal.

A report is the dict that a tool returns. The tool's docstring describes its keys.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

Report = dict[str, Any]  # As in `tools.common`, whose imports are too heavy for `--help`.

_MAX_NAMES_LISTED = 8
_BAR_WIDTH = 30


def format_written_shards(report: Report) -> Iterator[str]:
    """Yield the lines for the report of any tool that writes shards."""
    files = report["files"]
    names = files[0] if len(files) == 1 else f"{len(files)} files, {files[0]} to {files[-1]}"
    yield f"Wrote {report['records']:,} records to {names}"
    if report.get("dropped"):
        yield f"Left out the last {report['dropped']:,}"
    if report.get("repeated_headers"):
        yield f"Left out {report['repeated_headers']:,} row(s) that equal the header"
    if "classes" in report:
        yield from _format_image_folder(report)
    if report.get("lossy"):
        yield from _format_resizing(report)
    elif report.get("images"):
        outcomes = report["images"]
        kept = _format_kept_jpegs(outcomes, changed="rewritten")
        yield f"JPEGs: {outcomes['rewritten']:,} given restart markers, {kept}"


def _format_image_folder(report: Report) -> Iterator[str]:
    yield (
        f"{len(report['classes']):,} classes, labelled from 1; {report['converted']:,} images "
        f"converted to JPEG; {report['passed_over']:,} other files passed over"
    )
    for problem in report["unreadable"]:
        yield f"Left out {problem}"
    if report["unmatched_boxes"]:
        yield f"Left out {report['unmatched_boxes']:,} box(es) for images that are not here"
    num_rotated = report["rotated"]
    if num_rotated and report["exif"] == "apply":
        yield f"Turned {num_rotated:,} image(s) upright, as their EXIF data says"
    elif num_rotated:
        yield f"{num_rotated:,} image(s) have an EXIF rotation; --exif apply stores them upright"


def _format_resizing(report: Report) -> Iterator[str]:
    settings = report["lossy"]
    outcomes = report["images"]
    size = f"a short side of {settings['short_side']:,} at quality {settings['quality']}"
    kept = _format_kept_jpegs(outcomes, changed="resized")
    yield f"JPEGs: {outcomes.get('resized', 0):,} resized to {size}, {kept}"
    yield "This is lossy: the detail cannot be restored, so keep the originals."
    if report.get("scaled"):
        yield f"Scaled with them: {', '.join(report['scaled'])}"
    if report.get("metadata"):
        yield f"Copied {len(report['metadata'])} file(s) of TFDS metadata"


def _format_kept_jpegs(outcomes: Mapping[str, int], changed: str) -> str:
    """Say how many JPEGs had another outcome than `changed`, and which."""
    reasons = {
        outcome.replace("_", " "): count
        for outcome, count in outcomes.items()
        if count and outcome != changed
    }
    if not reasons:
        return "0 kept"
    return f"{sum(reasons.values()):,} kept ({_format_counts(reasons)})"


def format_windows(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `write_windows`."""
    yield from format_written_shards(report)
    yield (
        f"Tokens: {report['tokens']:,} read, {report['tokens_written']:,} written; "
        f"{_format_share(report['dropped_share'])} dropped, "
        f"{_format_share(report['repeated_share'])} repeated"
    )
    yield f"Ids: {report['min_id']:,} to {report['max_id']:,}"
    if report["split"]:
        yield f"Read the split {report['split']!r}; --split names another"
    if report["documents"]:
        ids = [f"{key}={report[key]}" for key in ("bos_id", "eos_id") if report[key] is not None]
        yield "; ".join([f"Documents: {report['documents']:,}", *ids])
    if report["null_documents"]:
        yield f"Left out {report['null_documents']:,} null document(s)"
    if report["mended_documents"]:
        yield f"In {report['mended_documents']:,} document(s), half a surrogate pair became U+FFFD"
    if report["sample"] is not None:
        yield f"Starts with: {report['sample']!r}"


def format_convert(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `write_records`."""
    yield from format_written_shards(report)
    if report.get("empty_rows"):
        yield f"Left out {report['empty_rows']:,} row(s) that hold nothing but delimiters"
    yield ""
    yield from f"features = {report['spec']}".split("\n")


def format_optimize(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `optimize_images`."""
    yield from format_written_shards(report)
    growth = report["bytes_after"] / report["bytes_before"] - 1
    yield f"Size:  {report['bytes_after']:,} bytes, {growth:+.1%}"
    for damaged in report["damaged_images"]:
        yield f"Kept a damaged JPEG in {damaged['path']}: record {damaged['record']}"


def format_verify(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `verify_records`."""
    damage = report["damage"]
    unchecked = report.get("unchecked", [])
    for problem in damage + unchecked:
        yield problem["message"]
    yield from _format_passed_over(report)

    findings = []
    if damage:
        findings.append(f"{len(damage):,} damaged place(s)")
    if unchecked:
        findings.append(f"{len(unchecked):,} file(s) not checked")
    verdict = ", ".join(findings) or "no damage"
    yield f"{report['files']:,} file(s), {report['records']:,} intact records, {verdict}"


def _format_passed_over(report: Report) -> Iterator[str]:
    """Yield a line that names the files that were not read, the rarest extensions first."""
    paths = report.get("passed_over")
    if not paths:
        return
    names = [path.rstrip("/").rpartition("/")[2] for path in paths]
    extension_counts = Counter(map(_extension, names))
    distinct = sorted(dict.fromkeys(names), key=lambda name: extension_counts[_extension(name)])
    line = f"Passed over {len(paths):,}: {', '.join(distinct[:_MAX_NAMES_LISTED])}"
    if len(distinct) > _MAX_NAMES_LISTED:
        line += " and others, which --json lists"
    yield line


def _extension(name: str) -> str:
    return name.rpartition(".")[2]


def format_index(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `build_indexes`."""
    indexed = f"{report['records']:,} records of {report['files']:,} file(s)"
    if "steps" in report:
        indexed = f"{report['steps']:,} steps in {indexed}"
    yield f"Indexed {indexed} in {report['index_dir']}"
    if "tokens" in report:
        yield f"Counted {report['tokens']:,} tokens"
    if text_indexes := report["text_indexes"]:
        yield f"Wrote {len(text_indexes):,} text index(es), such as {text_indexes[0]}"


def format_inspect(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `inspect_records`, and for its `contact_sheet` if any."""
    files = report["files"]
    compressions = Counter(file["compression"] or "uncompressed" for file in files)
    yield f"Files:    {len(files):,} ({_format_counts(compressions)}), {report['bytes']:,} bytes"
    counts = [file["records"] for file in files]
    yield f"Records:  {report['records']:,}, {_format_range(min(counts), max(counts))} in a file"
    sizes = report["record_bytes"]
    size_range = _format_range(sizes["min"], sizes["max"])
    yield f"Payloads: {size_range} bytes, {sizes['mean']:,} on average"
    yield f"Sampled:  {report['sampled']:,} ({_format_counts(report['kinds'])})"
    yield from _format_passed_over(report)
    yield from _format_features("Feature", report["features"])
    yield from _format_features("Feature list", report["feature_lists"])
    yield ""
    if "recipe" in report:
        yield f"# These records are for {report['job']}. With a transform from torchvision's v2:"
        yield from f"recipe = {report['recipe']}".split("\n")
        yield ""
    if report["sampled"] < report["records"]:
        yield "# From a sample. --sample 0 reads every record."
    yield from f"features = {report['spec']}".split("\n")
    if sheet := report.get("contact_sheet"):
        yield ""
        yield f"Wrote {len(sheet['records'])} images of {sheet['image_key']} to {sheet['path']}"


def _format_features(title: str, summaries: Mapping[str, Report]) -> Iterator[str]:
    if not summaries:
        return
    rows = [[title, "Type", "Values", "Present in"]]
    for name, summary in summaries.items():
        types = " or ".join(summary["dtypes"]) or "unset"
        if summary["images"]:
            types += f" ({', '.join(summary['images'])})"
        lengths = _format_range(summary["min_length"] or 0, summary["max_length"] or 0)
        rows.append([escape_unprintable(name), types, lengths, f"{summary['present']:,}"])
    yield ""
    yield from _format_table(rows)


def format_bench(report: Report) -> Iterator[str]:
    """Yield the lines for a report of `bench_records`."""
    source = "in an epoch"
    if report["generated"]:
        source = "drawn for this run"
    elif report["files"] is not None:
        source = f"in {report['files']:,} file(s)"
    yield f"Data:     {report['records']:,} records of {report['record_bytes']:,} bytes, {source}"
    yield (
        f"Workload: {report['workload']}, batches of {report['batch_size']:,}, shuffle "
        f"{report['shuffle']}, {report['cores']} core(s)"
    )
    yield ""
    yield from _format_stages(report["stages"], report["backend"])
    yield ""
    yield f"The bottleneck is {report['bottleneck']}. {report['advice']}"
    yield ""
    yield from _format_sweep(report["sweep"])
    yield ""
    yield f"For {report['best']['records_per_second']:,.0f} records/s, use:"
    for line in report["code"]:
        yield f"    {line}"
    if report["chart"]:
        yield f"Wrote {report['chart']}"


def _format_stages(stages: list[Report], backend: str) -> Iterator[str]:
    rows = [[f"Stage ({backend}, 1 thread)", "Records/s", "MB/s", "Share of the time"]]
    for stage in stages:
        share = f"{stage['share']:4.0%} {_format_bar(stage['share'])}"
        rows.append([stage["stage"], *_format_speeds(stage), share])
    return _format_table(rows, right_aligned=(1, 2))


def _format_sweep(results: list[Report]) -> Iterator[str]:
    top_rate = max(result["records_per_second"] for result in results)
    rows = [["Backend", "Workers", "Threads", "Records/s", "MB/s", ""]]
    for result in results:
        setting = [str(result[key]) for key in ("backend", "num_workers", "num_threads")]
        if result["error"]:
            outcome = f"failed: {result['error']}"
        else:
            outcome = _format_bar(result["records_per_second"] / top_rate)
        rows.append([*setting, *_format_speeds(result), outcome])
    return _format_table(rows, right_aligned=(1, 2, 3, 4))


def format_compile(report: Report) -> Iterator[str]:
    """Yield the line for a report of `compile_kernels`."""
    yield f"The kernels for {report['processor']} are in {report['directory']}"


def escape_unprintable(line: str) -> str:
    """Return a line with each unprintable character replaced by its backslash escape.

    Data must not move the cursor, colour the terminal or reverse the text.
    """
    return "".join(char if char.isprintable() else ascii(char).strip("'") for char in line)


def _format_table(rows: list[list[str]], right_aligned: Container[int] = ()) -> Iterator[str]:
    """Yield the rows as aligned lines. `right_aligned` has the indexes of columns of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = []
        for column, (cell, width) in enumerate(zip(row, widths)):
            if column in right_aligned:
                cells.append(cell.rjust(width))
            else:
                cells.append(cell.ljust(width))
        yield "  ".join(cells).rstrip()


def _format_speeds(result: Report) -> list[str]:
    return [f"{result['records_per_second']:,.0f}", f"{result['mb_per_second']:,.1f}"]


def _format_bar(fraction: float) -> str:
    return "#" * round(_BAR_WIDTH * fraction)


def _format_share(share: float) -> str:
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}"


def _format_range(low: int, high: int) -> str:
    if low == high:
        return f"{low:,}"
    return f"{low:,} to {high:,}"


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"
