import csv
import io
import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import peer
from tests.jobs.folders import Bars, write_bars

RED, BLUE = (255, 0, 0), (0, 0, 255)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_the_example_in_the_docs_learns_classes_that_no_site_has_together(command, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "jobs.md").read_text()
    code, commands = re.findall(r"```(?:python|sh)\n(.*?)```", page, re.DOTALL)[:2]
    assert len(code.splitlines()) < 30
    Path("digits.py").write_text(code)
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_bars("north", {"across": 20, "down": 20})
    write_bars("south", {"down": 20, "rising": 20}, seed=1)
    write_bars("held-out", {"across": 5, "down": 5, "rising": 5}, seed=2)
    write_bars("new", {"": 3}, seed=3)
    Path("south/down/cut.png").write_bytes(Path("south/down/0.png").read_bytes()[:60])
    learn, predict = (shlex.split(line)[1:] for line in commands.splitlines())
    command(*learn, "--batch", "16", "--local-steps", "5", "--rounds", "12")
    result = json.loads(Path("result/result.json").read_text())
    assert result["complete"] and (result["rows_used"], result["rows_read"]) == (80, 81)
    assert any("damaged" in note and "down/cut.png" in note for note in result["notes"])
    for agent in result["agents"]:
        assert agent["test"]["accuracy"] > 0.9 and agent["test"]["top two"] == 1
    rows = list(csv.DictReader(io.StringIO(command(*predict).stdout)))
    assert [(row["file"], row["class"]) for row in rows] == [(f"{n}.png", "across") for n in "012"]
    del sys.modules["digits"]


def test_every_way_to_save_a_picture_gives_the_same_pixels(tmp_path):
    pixels = np.full((16, 32, 3), 255, np.uint8)
    pixels[:, :16], pixels[:8, 16:] = RED, BLUE
    picture, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6  # "turn it a quarter clockwise to show it"
    clear = np.dstack([pixels, np.full((16, 32), 255, np.uint8)])
    clear[8:, 16:] = 0
    folder = tmp_path / "a"
    save(folder / "plain.png", picture)
    save(folder / "LOUD.JPG", picture, quality=100, subsampling=0)
    save(folder / "turned.jpeg", picture.rotate(90, expand=True), exif=exif, subsampling=0)
    save(folder / "print.jpg", picture.convert("CMYK"), quality=100)
    save(folder / "clear.png", Image.fromarray(clear))
    save(folder / "palette.gif", picture)
    save(folder / "deeper" / "large.webp", picture.resize((640, 320), 0), lossless=True)
    save(folder / "misnamed.jpg", picture, format="PNG")
    images = peer.ImageFolder(tmp_path, shape=(3, 16, 32))
    assert len(images) == 8 and not images.notes
    for at, (found, name) in enumerate(images):
        assert name == "a" and found.dtype == np.float32
        assert np.abs(found.transpose(1, 2, 0) - pixels / 255).mean() < 0.02, images.name(at)


def test_grey_images_of_8_and_16_bits_are_alike(tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    save(tmp_path / "a" / "8.png", Image.fromarray(ramp))
    save(tmp_path / "a" / "16.png", Image.fromarray(ramp.astype(np.uint16) * 257))
    images = peer.ImageFolder(tmp_path)
    assert images.stored_shape == (1, 16, 16) and len(images) == 2
    for found, _ in images:
        assert np.allclose(found, np.stack([ramp / 255] * 3))


def test_clutter_is_ignored_and_what_might_be_data_is_named(tmp_path):
    write_bars(tmp_path, {"across": 2, "down": 1})
    whole = (tmp_path / "down" / "0.png").read_bytes()
    save(tmp_path / "photo.jpg", Image.effect_noise((64, 64), 50))
    half = (tmp_path / "photo.jpg").read_bytes()[:1000]
    clutter = ".DS_Store", "down/._0.png", "__MACOSX/down/0.png", ".git/x.png", "down/Thumbs.db"
    odd = {"down/empty.png": b"", "down/half.jpg": half, "down/IMG.HEIC": b"?"}
    for name, content in (dict.fromkeys(clutter, whole) | odd).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "down" / "loop").symlink_to(tmp_path)
    (tmp_path / "down" / "gone.png").symlink_to("nowhere")
    (tmp_path / "unused").mkdir()
    images = peer.ImageFolder(tmp_path)
    assert [name for _, name in images] == ["across", "across", "down"]
    assert images.left_out == {"damaged images": 3, "images in no class's folder": 1}
    for name in ("photo.jpg", "gone.png", *odd):
        assert name in " ".join(images.notes)
    (tmp_path / "down" / "empty.png").write_bytes(whole)
    assert len(peer.ImageFolder(tmp_path)) == 4


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ({"train/across": 1, "val/across": 1}, "which are no classes"),
        ({"": 2}, "one sub-folder for each class"),
        ({"across": 0}, "holds no images"),
    ],
)
def test_a_folder_of_another_layout_is_refused(tmp_path, classes, message):
    write_bars(tmp_path, classes)
    with pytest.raises(peer.BaygoError, match=message):
        peer.fit(tmp_path)


def test_folders_need_no_job_and_sites_agree_on_a_shape(tmp_path):
    write_bars(north := tmp_path / "north", {"across": 9, "down": 9})
    write_bars(south := tmp_path / "south", {"Down": 9}, size=40)
    small = {"hidden": 8, "batch": 8, "local_steps": 2, "rounds": 2}
    mixed = peer.fit([north, south], test=south, **small)
    assert "Images are read as 3,64,64" in " ".join(mixed.notes)
    assert len(mixed.predict(south).prediction.classes) == 2
    dealt = peer.fit(north, agents=2, test=south, **small)
    assert "Images are read as 1,28,28" in " ".join(dealt.notes)
    assert [each.test["rows"] for each in dealt.outcome.agents.values()] == [9, 9]
    with pytest.raises(peer.BaygoError, match="need --model mlp"):
        peer.fit(north, model="logistic")
    inverted = peer.ImageFolder(north, ImageOps.invert)
    with pytest.raises(peer.BaygoError, match="leave out --image-shape"):
        peer.fit(inverted, image_shape=(3, 28, 28), **small)


@pytest.mark.parametrize(("lost", "at_step"), [(2, 1), (2, 20), (24, 1)])
def test_images_that_are_lost_during_a_run_cost_only_their_rows(tmp_path, lost, at_step):
    write_bars(north := tmp_path / "north", {"across": 12, "down": 12})
    write_bars(south := tmp_path / "south", {"down": 12, "rising": 12})
    write_bars(test := tmp_path / "test", {"across": 3, "down": 3, "rising": 3}, seed=1)
    damaged, *deleted = sorted(north.glob("*/*"))[:lost]
    steps = itertools.count(1)

    def network(shape, outputs):
        def spoil(module, inputs):
            if module.training and next(steps) == at_step:
                damaged.write_bytes(b"")
                for path in deleted:
                    path.unlink()

        (module := Bars().module(shape, outputs)).register_forward_pre_hook(spoil)
        return module

    result = peer.fit([north, south], factory=network, test=test, batch=8, local_steps=3, rounds=8)
    agent = result.outcome.agents["north"]
    assert (result.outcome.rows_used, result.outcome.rows_read) == (48 - lost, 48)
    if lost == 24:
        assert "north goes on without its rows" in result.outcome.problems[0]
        return
    assert result.complete and agent.report.left_out == {"damaged images": 2}
    assert all(str(path) in " ".join(result.notes) for path in (damaged, *deleted))
    assert agent.test["accuracy"] == 1
