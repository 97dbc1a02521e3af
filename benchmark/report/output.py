"""Put a report into its directory: it replaces the last report there, and touches no other file."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmark.report.runs import InputError

MANIFEST = ".report-files"  # lists what the report wrote, one path a line


@contextmanager
def replacing_report(out: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """Yield a scratch directory to write a report into. If that succeeds, its files take the old report's place."""
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Name a directory.")
    manifest = out / MANIFEST
    listed = manifest.read_text(encoding="utf-8").splitlines() if manifest.exists() else []
    old = [name for name in _files(out) if name in listed] if listed else []
    replaced = {(out / name).resolve() for name in old}
    for path in inputs:
        if path.resolve() in replaced:
            raise InputError(f"{path} belongs to the report in {out}, which would be replaced. Choose another --out.")

    with TemporaryDirectory() as scratch:
        yield Path(scratch)
        new = _files(Path(scratch))
        for name in new:
            if (out / name).exists() and (out / name).resolve() not in replaced:
                raise InputError(f"{out / name} is not from an earlier report. Move it, or choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        for name in old:
            (out / name).unlink()
        manifest.write_text("".join(f"{name}\n" for name in new), encoding="utf-8")
        for name in new:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(scratch, name), out / name)


def _files(directory: Path) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
