import numpy as np
import pytest

from isoeval.base.errors import DataError
from isoeval.data.images import open_image_folder

pytestmark = pytest.mark.frameworks


def save(folder, name, mode="RGB", colour=0, **options):
    from PIL import Image

    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (4, 2), colour).save(folder / name, **options)


def test_class_folders_give_sorted_files_and_labels_without_stray_files(tmp_path):
    for name in ["dog/b.JPG", "cat/deep/z.png", "cat/a.jpeg", ".cache/x.png", "__MACOSX/cat/a.png"]:
        save(tmp_path, name)
    for name in ["cat/._a.jpg", "cat/Thumbs.db", "notes.txt", "weights.h5"]:
        (tmp_path / name).write_text("no image")
    (tmp_path / "cow").mkdir()
    folder = open_image_folder(str(tmp_path))
    batch = folder.read(range(len(folder)))
    assert folder.classes == ("cat", "cow", "dog")
    assert tuple(batch) == folder.names == ("image", "file", "label")
    assert batch["file"] == ["cat/a.jpeg", "cat/deep/z.png", "dog/b.JPG"]
    assert batch["label"] == ["cat", "cat", "dog"]
    with pytest.raises(DataError, match="preprocess="):
        folder.check(["image"], numbers=True)


@pytest.mark.parametrize(
    ("mode", "colour", "rgb"),
    [
        ("L", 9, [9, 9, 9]),
        ("I;16", 0x8000, [128, 128, 128]),
        ("P", (1, 2, 3), [1, 2, 3]),
        ("CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("RGBA", (1, 2, 3, 0), [1, 2, 3]),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, rgb):
    save(tmp_path, "a.tif", mode, colour)
    folder = open_image_folder(str(tmp_path))
    assert (folder.classes, folder.names) == (None, ("image", "file"))
    assert np.asarray(folder.read([0])["image"][0])[0, 0].tolist() == rgb


def test_exif_rotation_is_applied(tmp_path):
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path, "a.jpg", exif=exif)
    assert open_image_folder(str(tmp_path)).read([0])["image"][0].size == (2, 4)


def test_a_truncated_image_is_named(tmp_path):
    save(tmp_path, "a.bmp")
    (tmp_path / "a.bmp").write_bytes((tmp_path / "a.bmp").read_bytes()[:-10])
    with pytest.raises(DataError, match=r"a\.bmp cannot be read"):
        open_image_folder(str(tmp_path)).read([0])


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no images"), (["a.png", "cat/b.png"], r"top \(a.png\).*cat/b.png"), (["a.png", "b.HEIC"], "open b.HEIC")],
)
def test_a_folder_that_would_lose_images_is_refused(tmp_path, names, message):
    for name in names:
        save(tmp_path, name, format="PNG")
    with pytest.raises(DataError, match=message):
        open_image_folder(str(tmp_path))


def test_a_loop_of_links_is_refused(tmp_path):
    save(tmp_path, "cat/a.png")
    (tmp_path / "cat/up").symlink_to(tmp_path)
    with pytest.raises(DataError, match="link"):
        open_image_folder(str(tmp_path))


def test_a_file_that_cannot_be_opened_is_not_taken_for_a_stray_one(tmp_path):
    save(tmp_path, "a.png")
    (tmp_path / "b.raw").symlink_to("/proc/sys/vm/drop_caches")  # Not even root may read it.
    with pytest.raises(DataError, match=r"b\.raw"):
        open_image_folder(str(tmp_path))
