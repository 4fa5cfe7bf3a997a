import io
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from starlette.testclient import TestClient

from tests.folders import picture, save
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.check import Check
from twopfl_flwr.data.lists import OFFERED, RUN_SCALE
from twopfl_flwr.data.sheets import as_csv
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.labelling.app import build_app
from twopfl_flwr.labelling.finding import find_list
from twopfl_flwr.labelling.server import serve
from twopfl_flwr.labelling.worklist import Worklist

MARKUP = "<img src=x onerror=document.title=1>"
CLASSES = ["dark", "light", "=cmd", MARKUP, "é, or not", *(f"kind {n}" for n in range(9))]
FILES = ["a.png", f"{MARKUP}.png", "=b #1.png", "c.png"]


def write_list(folder, files, name="label-next.csv"):
    """As a run does. The second row is for scoring, so has no suggestion."""
    rows = [
        (file, "", *(("", "scoring") if at == 1 else ("light", "training")))
        for at, file in enumerate(files)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(as_csv(("file", "label", "suggestion", "purpose"), rows))
    (folder / OFFERED).write_text("\n".join(CLASSES), "utf-8")
    return folder / name


@pytest.fixture
def site(tmp_path):
    for seed, file in enumerate(FILES):
        save(tmp_path / "site" / file, picture("mid", seed, (30, 40)))
    return write_list(tmp_path / "site", FILES).parent


def opened(path, images=None):
    file = find_list(path)
    return Worklist(file, images or file.parent)


def client(path):
    return TestClient(build_app(opened(path), "token"), "http://127.0.0.1/token/")


def labels_read(site):
    catalogue = Catalogue(site)
    assert catalogue.problems() == []
    return {f: label for f, label in zip(catalogue.files, catalogue.labels, strict=True) if label}


def test_a_run_reads_the_answers_and_cannot_tell_as_no_label(site):
    answers = dict(zip(FILES, ["=cmd", MARKUP, "é, or not", "cannot tell"], strict=True))
    worklist = opened(site)
    for file, label in answers.items():
        worklist.answer(file, label, "")
    assert opened(site).labels() == answers
    assert "a.png,'=cmd," in worklist.path.read_text("utf-8")
    check = Check(site, 8, None, False)
    assert check.all_problems == []
    assert set(check.datasets[site].classes) == {"=cmd", MARKUP, "é, or not"}
    assert sum(len(part.only_labelled()) for part in check.datasets[site].splits.values()) == 3


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,label,suggestion\na.png,{},light\nc.png,Dark,light", "ascii"),
        (
            'Süd;;\r\n\r\nNote;Label;File\r\n"a; ""b""\nc";{};a.png\r\n=1;dark;c.png\r\n',
            "utf-8-sig",
        ),
        ('"file";"label";"é"\r\n"a.png";{};  07\r\n;;\r\n"c.png";"dark";\r\n', "cp1252"),
        ("label\tfile\r\ndark\tc.png\r\n{}\t.\\a.png\r\n{}\ta.png\r\n", "utf-16"),
    ],
)
def test_only_the_answer_changes_in_a_list_from_a_spreadsheet(site, text, encoding):
    (path := site / "label-next.csv").write_bytes(text.replace("{}", "").encode(encoding))
    path.chmod(0o660)
    worklist = opened(site)
    assert worklist.labels() == {"a.png": "", "c.png": "dark"}
    worklist.answer("a.png", "light", "")
    assert path.read_bytes() == text.replace("{}", "light").encode(encoding)
    assert path.stat().st_mode & 0o777 == 0o660
    worklist.answer("a.png", "é, or not", "light")
    assert labels_read(site)["a.png"] == "é, or not"


def test_a_row_that_stops_short_of_the_label_is_lengthened(site):
    (site / "label-next.csv").write_text("file,note,label\na.png\nc.png,x")
    for file in ("a.png", "c.png"):
        opened(site).answer(file, "dark", "")
    assert (site / "label-next.csv").read_text() == "file,note,label\na.png,,dark\nc.png,x,dark"


def test_pages_that_share_a_list_keep_each_others_answers(site):
    pages = [opened(site) for _ in FILES]
    with ThreadPoolExecutor(len(FILES)) as pool:
        list(pool.map(lambda page, file: page.answer(file, "dark", ""), pages, FILES))
    assert labels_read(site) == dict.fromkeys(FILES, "dark")
    with pytest.raises(TwopflError, match="changed elsewhere, to dark"):
        pages[1].answer("a.png", "light", "")
    pages[1].answer("a.png", "", "dark")
    assert pages[0].labels()["a.png"] == ""


def test_answers_outlast_a_spreadsheet_that_saves_an_older_copy(site):
    worklist = opened(site)
    worklist.answer("a.png", "dark", "")
    worklist.path.write_text("label;file\nlight;c.png\n;a.png\n")
    assert worklist.labels() == {"c.png": "light", "a.png": "dark"}
    assert labels_read(site) == {"c.png": "light", "a.png": "dark"}
    worklist.path.write_text(broken := 'file,label\n"a.png,\n')
    with pytest.raises(TwopflError, match="stray quote"):
        worklist.answer("a.png", "light", "dark")
    assert worklist.path.read_text() == broken


def test_the_newest_list_opens_and_no_image_gets_two_labels(site):
    older = opened(site)
    older.answer("a.png", "dark", "")
    write_list(site, FILES, "label-next-2.csv")
    newest = write_list(site, FILES, "label-next-10.csv")
    newer = opened(site)
    assert (newer.path, list(newer.labels())) == (newest, FILES[1:])
    newer.answer("c.png", "dark", "")
    with pytest.raises(TwopflError, match=r"c.png is dark in label-next-10\.csv"):
        older.answer("c.png", "light", "")
    # A run takes the first free name, so the newest may have the lowest number.
    (receipt := site / ".label-next-2.csv.sha256").touch()
    os.utime(receipt, (0, newest.stat().st_mtime + 60))
    assert find_list(site).name == "label-next-2.csv"


def test_a_list_in_a_runs_folder_needs_the_images_folder(site, tmp_path):
    path = write_list(tmp_path / "run/sites/site", FILES, "label-next-2.csv")
    with pytest.raises(TwopflError, match="as --images"):
        opened(path)
    worklist = opened(path, site)
    worklist.answer("a.png", "dark", "")
    assert f"copy {path} into {site}" in worklist.next_step
    shutil.copy(path, site)
    assert labels_read(site) == {"a.png": "dark"}


def test_what_cannot_be_labelled_is_refused_with_its_fix(site, tmp_path):
    write_list(tmp_path / "run/sites/arrays", ["3", "17"])
    (site / OFFERED).unlink()
    (tmp_path / "empty").mkdir()
    for name in ("a.npz", "a.xlsx", "a.csv"):
        (tmp_path / name).write_text("x,y\n")
    for path, message in {
        "": f"Give one of: {site}",
        "run": "Give one of: .*run/sites/arrays",
        "run/sites/arrays": "rows of an .npz",
        "a.npz": "train_labels",
        "a.xlsx": "saved as CSV",
        "a.csv": "header row with file and label",
        "empty": "`twopfl run` writes one",
        "absent": "There is no",
        "site": "List them in .*twopfl.toml",
    }.items():
        with pytest.raises(TwopflError, match=message):
            opened(tmp_path / path)
    (site / "twopfl.toml").write_text("classes = ['new']")
    save(site / "old/0.png", picture("dark"))
    assert opened(site).classes == ["new", "light", "old"]
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(TwopflError, match="--port"),
    ):
        serve(opened(site), taken.getsockname()[1], open_browser=False)


def test_only_the_page_itself_is_answered(site):
    page, answer = client(site), {"file": "a.png", "label": "dark", "was": ""}
    for address in ("", "state", "image?file=a.png", "page.js"):
        assert page.get(address).status_code == 200
        assert page.get(f"http://127.0.0.1/{address}").status_code == 403
        assert page.get(f"http://127.0.0.1/tokén/{address}").status_code == 403
        assert page.get(address, headers={"Host": "rebound.test"}).status_code == 400
    for origin in ("http://other.test", "http://127.0.0.1:81", "null"):
        assert page.post("answer", json=answer, headers={"Origin": origin}).status_code == 403
    assert page.post("answer", json=answer | {"label": "typo"}).status_code == 409
    assert page.post("answer", json=[]).status_code == 400
    assert labels_read(site) == {}


def test_only_listed_images_of_the_site_are_served(site, tmp_path):
    outside = save(tmp_path / "secret.png", picture("dark"))
    (site / "notes.txt").write_text("private")
    write_list(site, ["a.png", *(strays := ["../secret.png", str(outside), "notes.txt"])])
    page = client(site)
    for file in [*strays, "c.png"]:
        assert page.get("image", params={"file": file}).status_code == 409
        answer = {"file": file, "label": "cannot tell", "was": ""}
        assert page.post("answer", json=answer).status_code == 409


def test_images_are_full_size_and_on_the_scale_of_training(tmp_path):
    values = np.arange(40 * 40, dtype=np.uint16).reshape(40, 40)
    save(tmp_path / "dim.png", values // 4)
    save(tmp_path / "unlisted.png", values * 2)
    tifffile.imwrite(tmp_path / "deep.tif", values)
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.WindowCenter, scan.WindowWidth = pydicom.uid.CTImageStorage, 500, 400
    scan.set_pixel_data(values, "MONOCHROME1", 12)
    scan.save_as(tmp_path / "scan", enforce_file_format=True)
    write_list(tmp_path, files := ["dim.png", "deep.tif", "scan"])

    def shown(file):
        content = client(tmp_path).get("image", params={"file": file}).content
        return np.asarray(Image.open(io.BytesIO(content)))

    trained = Check(tmp_path, 40, None, False).datasets[tmp_path].train.images
    for file in files:
        assert np.array_equal(shown(file), trained.as_pil(trained.names().index(file)))
    (tmp_path / RUN_SCALE).write_text("[0, 8191]")
    assert shown("deep.tif").max() == round(255 * 1599 / 8191)
    (tmp_path / "twopfl.toml").write_text("range = [0, 1599]")
    assert shown("deep.tif").max() == 255


@contextmanager
def command(*words):
    """Yields the page's address, and ends with a kill. Importing PyTorch would fail."""
    script = "import sys; sys.modules['torch'] = None; from twopfl_flwr.cli import main; main()"
    line = [sys.executable, "-c", script, "label", "--no-browser", *words]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(out.split()[1] for out in process.stdout if out.startswith("Open "))
        finally:
            process.kill()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"],
        )
        expect.set_options(timeout=30_000)
        yield browser.new_page()


@pytest.mark.needs("chromium")
def test_a_list_is_labelled_by_keys_in_a_browser(site, page):
    def press(key, then_shown):
        page.keyboard.press(key)
        expect(page.locator("#stage img")).to_have_attribute("alt", then_shown)

    (site / "broken.png").write_text("no image")
    write_list(site, [*FILES[:3], "broken.png", FILES[3]])
    addresses, errors = [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with command(site) as url:
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", url)
        page.goto(url)
        expect(page.locator("#scale")).to_contain_text("40×30")
        page.keyboard.press(".")
        expect(page.locator("#scale")).to_have_text("40×30, 100%")
        assert page.request.get(f"{url}state").text().count("light") == 1  # As a class.
        assert not any("suggestion" in address for address in addresses)
        page.keyboard.press("?")
        expect(page.locator("#suggestion")).to_have_text("The model suggests light")

        press("4", FILES[1])
        expect(page.locator("#suggestion")).to_have_text("Show the suggestion")
        page.keyboard.press("?")
        expect(page.locator("#suggestion")).to_have_text("There is no suggestion")
        press("1", FILES[2])
        press("Backspace", FILES[1])
        assert labels_read(site) == {"a.png": MARKUP}
        press("b", FILES[2])

        page.reload()
        expect(page.locator("#stage img")).to_have_attribute("alt", FILES[2])
        page.keyboard.press("0")
        expect(page.locator("#message")).to_contain_text("broken.png cannot be read")
        page.keyboard.press("1")  # An image that is not shown gets no label.
        press("ArrowRight", FILES[3])
        page.keyboard.type("/cmd\n")
        expect(page.locator("#message")).to_contain_text("with 1 unanswered")
        expect(page.locator("#tally")).to_have_text("4 of 5 answered")
        press("ArrowLeft", FILES[3])
        expect(page.locator("[aria-pressed=true] .name")).to_have_text("=cmd")
    page.keyboard.press("1")
    expect(page.locator("#alert")).to_contain_text("has stopped")
    assert labels_read(site) == {FILES[0]: MARKUP, FILES[1]: "kind 5", FILES[3]: "=cmd"}
    assert (page.locator("img").count(), errors) == (1, [])

    # Grades are their own keys, and a typing error is asked about again.
    (site / OFFERED).write_text("0\n1\n2")
    (site / "label-next.csv").write_text("file,label\na.png,11\nc.png,\n")
    with command(site) as url:
        page.goto(url)
        expect(page.locator("#stray")).to_contain_text("11")
        expect(page.locator("#stage img")).to_be_visible()
        press("0", "c.png")
    assert labels_read(site) == {"a.png": "0"}
