"""What a recording keeps of an image's file: the same upright pixels, and nothing about where it was taken."""

from io import BytesIO

import pytest
from image_files import saved
from PIL import ExifTags, Image, PngImagePlugin
from tiny_vision import picture

from turnout.heads.errors import ImageTooLarge
from turnout.heads.images import limits
from turnout.heads.images.decoding import decode
from turnout.heads.images.metadata import without_metadata

SECRET = b"12 Harbour Road"
PHOTO = picture(0, 48, 32)


def exif_of(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Artist] = SECRET.decode()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (51.0, 30.0, 12.0), ExifTags.GPS.GPSAreaInformation: SECRET}
    return exif.tobytes()


def xmp_of(orientation):
    return b'<x tiff:Orientation="%d" place="%s"/>' % (orientation, SECRET)


def png_with_xmp_after_its_pixels(orientation):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", xmp_of(orientation).decode())
    plain, noted = saved(PHOTO), saved(PHOTO, pnginfo=notes)
    return plain[:-12] + noted[33 : 33 + len(noted) - len(plain)] + plain[-12:] + SECRET


def with_exif(kind, mode="RGB", **options):
    return lambda orientation: saved(PHOTO.convert(mode), kind, exif=exif_of(orientation), **options)


FILES = {
    "jpeg": with_exif("JPEG", comment=SECRET, restart_marker_blocks=1),
    "progressive jpeg": with_exif("JPEG", progressive=True),
    "cmyk jpeg": with_exif("JPEG", "CMYK"),
    "jpeg in rgb": with_exif("JPEG", keep_rgb=True),
    "jpeg with xmp and a video": lambda orientation: saved(PHOTO, "JPEG", xmp=xmp_of(orientation)) + SECRET,
    "jpeg with a preview": with_exif("MPO", save_all=True, append_images=[picture(1, 16, 16)]),
    "png": with_exif("PNG"),
    "png with a palette": with_exif("PNG", "P", transparency=3),
    "png with xmp": png_with_xmp_after_its_pixels,
    "webp": with_exif("WEBP", xmp=xmp_of(1)),
    "lossless webp": with_exif("WEBP", "RGBA", lossless=True),
    "tiff": with_exif("TIFF"),
    "avif": with_exif("AVIF", speed=10),
    "gif": lambda _: saved(PHOTO, "GIF", comment=SECRET),
}


@pytest.mark.parametrize("name", FILES)
def test_the_upright_pixels_stay_and_the_notes_go(name):
    for orientation in range(1, 9):
        sent = FILES[name](orientation)
        bare = without_metadata(sent, name)
        assert SECRET in sent and SECRET not in bare
        assert set(Image.open(BytesIO(bare)).getexif()) <= {ExifTags.Base.Orientation}
        assert decode(bare, name) == decode(sent, name)
        assert without_metadata(bare, name) == bare


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_the_usual_formats_are_not_encoded_again(kind):
    plain = saved(PHOTO, kind, icc_profile=b"the colours")
    assert without_metadata(saved(PHOTO, kind, icc_profile=b"the colours", exif=exif_of(1)), kind) == plain


def test_a_file_that_grows_past_the_limit_is_refused(monkeypatch):
    sent = saved(PHOTO, "TIFF", compression="jpeg", quality=10)
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", len(sent))
    with pytest.raises(ImageTooLarge):
        without_metadata(sent, "image")
