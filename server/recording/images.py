"""Storing a request's images. Each file is stored once, without its metadata, under the SHA-256 of what is left."""

import sqlite3
from dataclasses import dataclass
from hashlib import sha256
from typing import Self

from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
from turnout.heads.images.limits import check_request_pixels
from turnout.heads.recording import ImageDigests, ImageFile
from turnout.server.recording.pending import PendingWrite

HAS_IMAGE = "SELECT 1 FROM images WHERE digest = ?"
ADD_IMAGE = "INSERT INTO images (digest, media_type, data) VALUES (?, ?, ?)"


@dataclass(frozen=True)
class ImagesToStore:
    column: str | None  # The request's `images` column, which is null if it has none.
    files: dict[str, ImageFile]  # By digest.

    @classmethod
    def of(cls, write: PendingWrite) -> Self | None:
        """None unless all are images within the limits. JPEG, PNG and WebP files are not decoded for this."""
        if not write.has_images_to_store:
            return cls(None, {})
        from turnout.heads.images.metadata import without_metadata  # It loads Pillow.

        files = {}

        def add(asset: Asset) -> str:
            bare = Asset(without_metadata(asset.read_bytes(), asset.place))
            digest = sha256(bare.read_bytes()).hexdigest()
            files[digest] = ImageFile(bare.header().media_type, bare.read_bytes())
            return digest

        try:
            check_request_pixels(sum(asset.header().pixel_count for asset in (*write.assets.values(), *write.images)))
            assets = {reference: add(asset) for reference, asset in write.assets.items()}
            digests = ImageDigests(assets=assets, images=[add(asset) for asset in write.images])
        except TurnoutError:
            return None
        return cls(digests.model_dump_json(), files)

    def missing_from(self, database: sqlite3.Connection) -> dict[str, ImageFile]:
        return {
            digest: file for digest, file in self.files.items() if not database.execute(HAS_IMAGE, (digest,)).fetchone()
        }


def add_images(database: sqlite3.Connection, files: dict[str, ImageFile]) -> None:
    for digest, file in files.items():
        database.execute(ADD_IMAGE, (digest, file.media_type, file.data))
