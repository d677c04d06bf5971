"""Images in requests and cases. Nothing here imports torch, and Pillow is imported only once an image is opened."""

from turnout.heads.images.asset import Asset
from turnout.heads.images.decoded import DecodedImage, Header, RequestImage
from turnout.heads.images.references import Reference, references_in, replace_references, split_at_references

__all__ = [
    "Asset",
    "DecodedImage",
    "Header",
    "Reference",
    "RequestImage",
    "references_in",
    "replace_references",
    "split_at_references",
]
