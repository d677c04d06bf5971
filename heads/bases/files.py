"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import file_digest, sha256
from pathlib import Path, PurePosixPath

from huggingface_hub import metadata_load, snapshot_download
from yaml import YAMLError

from turnout.heads.bases.releases import pinned_revision
from turnout.heads.errors import LoadError

HUB_ID = r"\w[\w.-]*/[\w.-]+"
HUB_MODEL = re.compile(rf"(?P<name>{HUB_ID})(@(?P<revision>\w[\w./-]*))?")

# All that is needed to recognise a model and work out its size.
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.yaml", "adapter_model.safetensors"]
SCRIPT_FILES = ["serve_knowline.sh"]  # Such a script is all that marks its decider. It is read as text, and never run.
HEAD_FILES = ["head.safetensors", "readout.safetensors", "head.pt", "slot_head.pt"]
WEIGHT_FILES = ["*.safetensors", "*.safetensors-*"]


@dataclass(frozen=True)
class Source:
    """From the Hub, `path` has only the small files at the top until more are asked for."""

    name: str  # A Hub id, or a folder's absolute path.
    revision: str | None  # The Hub commit; None for a folder.
    path: Path
    subfolder: str = ""  # Where in the repository `path` is.

    @property
    def short_name(self) -> str:
        """What replies call it. A folder's place on the disk is nobody else's business."""
        return self.name if self.revision else Path(self.name).name

    def inner(self, subfolder: str) -> "Source":
        if PurePosixPath(subfolder).is_absolute() or ".." in PurePosixPath(subfolder).parts:
            raise LoadError(f"{self.name} names the folder {subfolder!r}, which is not inside it.")
        found = Source(self.name, self.revision, self.path / subfolder, str(PurePosixPath(self.subfolder, subfolder)))
        found._fetch(SMALL_FILES)
        return found

    def file(self, name: str) -> Path:
        """The place of a file that is not among the small ones. It is downloaded, if there is such a file."""
        self._fetch([name])
        return self.path / name

    @cached_property
    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        self._fetch(WEIGHT_FILES)
        return sorted({path for pattern in WEIGHT_FILES for path in self.path.glob(pattern)})

    @cached_property
    def licence(self) -> str | None:
        """As its model card states it."""
        with suppress(LoadError, OSError, ValueError, YAMLError):
            self._fetch(["README.md"])
            card = metadata_load(self.path / "README.md") or {}
            stated = card.get("license_name") or card.get("license")
            return stated and re.sub(r"[^\w .,+-]", "", str(stated))[:80]
        return None

    def _fetch(self, patterns: Sequence[str]) -> None:
        if self.revision:
            _download(self.name, self.revision, self.subfolder, patterns)


def locate(model: str | Path, revision: str | None = None) -> Source:
    """`model` is a folder, or `owner/name` on the Hub, which `@` and a branch, tag or commit may follow."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Source(str(folder.resolve()), None, folder.resolve())
    if not (named := HUB_MODEL.fullmatch(str(model))) or ".." in str(model):
        raise LoadError(f"{model} is neither a folder nor a Hub id of the form owner/name or owner/name@revision.")
    name = named["name"]
    patterns = [*SMALL_FILES, *HEAD_FILES, *SCRIPT_FILES]
    path = _download(name, named["revision"] or revision or pinned_revision(name), "", patterns)
    return Source(name, path.name, path)


def _download(name: str, revision: str | None, subfolder: str, patterns: Sequence[str]) -> Path:
    wanted, unwanted = ([str(PurePosixPath(subfolder, p)) for p in ps] for ps in (patterns, ["*/*", "consolidated*"]))
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted))
    except (OSError, ValueError) as error:
        model = f"{name}@{revision}" if revision else name
        raise LoadError(f"{model} is not a folder, and the Hub did not supply it: {error}") from None


def joint_digest(paths: Sequence[Path]) -> str:
    return sha256("".join(map(content_digest, paths)).encode()).hexdigest()


def content_digest(path: Path) -> str:
    if re.fullmatch("[0-9a-f]{64}", blob := path.resolve().name):  # The Hub's cache names files by this hash.
        return blob
    return _hash_file(path, path.stat().st_ctime_ns)


@lru_cache(256)
def _hash_file(path: Path, _changed_ns: int) -> str:
    with path.open("rb") as stream:
        return file_digest(stream, "sha256").hexdigest()
