import hashlib
import shutil
from pathlib import Path

FORMATS = {"zip": "zip", "tar.gz": "gztar", "tar.xz": "xztar"}


def package(suffix):
    shutil.make_archive("dist/greeter", FORMATS[suffix], root_dir="src")
    return f"dist/greeter.{suffix}"


def checksums(paths):
    files = sorted(map(Path, paths))
    lines = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files]
    Path("dist/SHA256SUMS").write_text("".join(lines))
