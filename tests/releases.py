"""What earlier releases wrote."""

import lzma
import shutil
from pathlib import Path

STORED = Path(__file__).parent / "stored"
WRITTEN_AT = "/tmp/stored"  # The manifests name their bases by this path.


def unpack(directory):
    """A copy whose manifests point at the copied bases."""
    root = shutil.copytree(STORED, directory / "stored")
    for manifest in root.rglob("turnout.json"):
        manifest.write_text(manifest.read_text().replace(WRITTEN_AT, root.as_posix()))
    # A set head is 2 MB whatever its base. This one's weights were rounded before it was calibrated, so it packs well.
    for packed in root.rglob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return root
