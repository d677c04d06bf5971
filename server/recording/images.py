"""Storing a request's images. Each file is stored once, as it was sent, under the SHA-256 of its bytes."""

import sqlite3
from dataclasses import dataclass
from hashlib import sha256
from typing import Self

from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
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
        """None if one is no image within the limits. Nothing is decoded, so a model that cannot see records cheaply."""
        if not write.is_new or not (write.assets or write.images):
            return cls(None, {})
        files = {}

        def add(asset: Asset) -> str:
            digest = sha256(asset.read_bytes()).hexdigest()
            files[digest] = ImageFile(asset.header().media_type, asset.read_bytes())
            return digest

        try:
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
