import base64
import io
import itertools
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import beam_llm
from beam_llm.core import storage
from beam_llm.engine import lazy
from tests.planning.support import word_model
from tests.support import stand_in
from tests.support.images import answer_with_colours, described, square
from tests.support.jobs import read_delta, read_jsonl, run_job, write_jsonl
from tests.support.streams import run_stream

RED, BLUE = square("red"), square("blue")
RED_BASE64 = base64.b64encode(RED).decode()
ASK = {"image_columns": "image", "prompt_template": "Which?"}


@pytest.fixture
def server(server):
    server.intercept = answer_with_colours
    return server


@pytest.fixture
def root(tmp_path):
    """A folder of images, and beside it one that no cell may reach."""
    for folder in ("photos/more", "photos-private"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "photos/red.png").write_bytes(RED)
    (tmp_path / "photos/more/blue.bmp").write_bytes(square("blue", kind="BMP"))
    (tmp_path / "photos-private/green.png").write_bytes(square("green"))
    return tmp_path / "photos"


@contextmanager
def web_host(pages):
    """A page is an image, or the address that it redirects to."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            page = pages.get(self.path.partition("?")[0], b"")
            self.send_response_only(302 if isinstance(page, str) else 200 if page else 404)
            if isinstance(page, str):
                self.send_header("Location", page)
            self.end_headers()
            self.wfile.write(page if isinstance(page, bytes) else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


def check(generate, cases, column="image", **options):
    """Each case is a cell with its answer, or with a part of its error."""
    rows = generate([{"id": index, column: cell} for index, (cell, _) in enumerate(cases)], **options)
    assert len(rows) == len(cases)
    for row in rows:
        expected, error = cases[row["id"]][1], row["model_output_error"]
        assert f"{expected} Which?" == row["model_output"] or (
            error
            and error.startswith("invalid_input")
            and expected in error
            and expected not in ("red", "blue")
        ), (row["id"], expected, row["model_output"], error)


def test_every_form_of_a_cell_is_sent_or_names_its_fault(generate, server, root):
    Image.new("1", (8001, 8000)).save(vast := io.BytesIO(), "PNG")
    (root / "heavy.png").write_bytes(RED + bytes(20 << 20))
    (root / "large.png").write_bytes(RED + bytes(17 << 20))
    (root / "[1] red.png").write_bytes(RED)
    (root / "alias.png").symlink_to("red.png")
    good = [
        *((cell, "red") for cell in (RED, RED_BASE64, f"data:image/png;base64,{RED_BASE64}")),
        *(
            (cell, "red")
            for cell in ("red.png", " ./red.png ", "more/../red.png", "alias.png", "[1] red.png")
        ),
        *((cell, "red") for cell in (str(root / "red.png"), root / "red.png", f"file://{root}/red.png")),
        ({"bytes": RED, "path": "../photos-private/green.png"}, "red"),
        ({"bytes": None, "path": "more/blue.bmp"}, "blue"),
        ([BLUE, None, "red.png"], "blue red"),
        ('["red.png", {"path": "more/blue.bmp"}]', "red blue"),
    ]
    bad = [
        *((cell, "has no image in image") for cell in (None, "", [], {"bytes": None, "path": None})),
        *((cell, "is broken") for cell in (b"text", RED[:20], square("red", kind="EPS"))),
        (7, "holds int"),
        ("data:image/png;base64,A", "not valid base64"),
        ("missing.png", "is not a file"),
        ("heavy.png", "over 20 MiB"),
        (["large.png"] * 4, "over 64 MiB"),
        (vast.getvalue(), "over 64,000,000 pixels"),
        ([RED] * 65, "The limit is 64"),
    ]
    check(generate, good + bad, **ASK, image_root=root)

    assert sorted(described(server)) == [f"{each} Which?" for each in ("blue", "blue red", "red", "red blue")]


def test_a_cell_reaches_no_other_file_or_host(generate, server, root, gcs):
    private = root.with_name("photos-private")
    (root / "link.png").symlink_to(private / "green.png")
    (root / "door").symlink_to(private)
    os.mkfifo(root / "pipe.png")
    storage.write(f"{gcs}/green.png", square("green"))
    with web_host({"/green.png": square("green")}) as other:
        pages = {"/red.png": RED, "/moved": "/red.png", "/loop": "/loop", "/heavy.png": RED + bytes(20 << 20)}
        pages |= {"/away": f"http://{other.name}/green.png", "/file": f"file://{private}/green.png"}
        with web_host(pages) as ours:
            outside = ["../photos-private/green.png", "link.png", "door/green.png", f"{gcs}/green.png"]
            outside += [f"{private}/green.png", f"file://{private}/green.png", f"{private}/missing.png"]
            elsewhere = [other.name, f"{ours.name}@{other.name}", f"{other.name}\\@{ours.name}"]
            elsewhere += [f"{other.name}#@{ours.name}", f"{other.name}/{ours.name}", f"{ours.name}/away?"]
            cases = [
                *((f"HTTP://{ours.name}/{page}", "red") for page in ("red.png?key=1", "moved")),
                *((cell, "is not under image_root") for cell in outside),
                *((cell, "is not a file") for cell in ("pipe.png", "more")),
                *((cell, "is no path") for cell in ("red.png\0", "a/" * 5000)),
                *((f"http://{name}/green.png", "not on image_hosts") for name in elsewhere),
                (f"http://{ours.name}/file", "not on image_hosts"),
                (f"http://{ours.name}/loop", "redirects more than 5 times"),
                (f"http://{ours.name}/heavy.png", "over 20 MiB"),
                (f"http://{ours.name}/gone?signature=secret", "/gone' cannot be read: HTTP 404"),
            ]
            # The other host's name starts and ends like two that are allowed.
            hosts = [ours.name, other.name[:-1], other.name[1:], "127.0.0.1"]
            check(generate, cases, **ASK, image_root=root, image_hosts=hosts)
            check(generate, [("red.png", "Set image_root"), (f"http://{other.name}/", "(none)")], **ASK)

    assert (other.asked, described(server)) == ([], ["red Which?"])


def test_image_hosts_holds_conversations_to_the_same_rules(generate, server):
    def talk(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]}]

    with web_host({"/red.png": RED}) as ours, web_host({"/red.png": RED}) as other:
        url, elsewhere = f"http://{ours.name}/red.png", f"http://{other.name}/red.png"
        cases = [
            (talk({"type": "image_url", "image_url": {"url": url, "detail": "low"}, "uuid": "a"}), "red"),
            (talk({"type": "image_url", "image_url": {"url": elsewhere}}), "not on image_hosts"),
            (talk({"type": "input_image", "image_url": elsewhere}), "not on image_hosts"),
            (talk({"type": "text", "text": "a", "uuid": "a", "image_url": elsewhere}), "not on image_hosts"),
            (talk({"video_url": elsewhere}), "video_url must be a data URL"),
            (talk({"type": "audio_url", "audio_url": {"url": url}}), "audio_url must be a data URL"),
        ]
        check(generate, cases, "talk", messages_column="talk", image_hosts=ours.name)
        (body,) = server.requests
        sent = {"url": f"data:image/png;base64,{RED_BASE64}", "detail": "low"}
        assert body["messages"] == talk({"type": "image_url", "image_url": sent})

        (row,) = generate(
            [{"talk": cases[1][0], "image": BLUE}], messages_column="talk", image_columns="image"
        )
    assert (row["model_output"], other.asked) == (f"blue {elsewhere} Which?", [])


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_rows_are_ordered_and_resumed_by_their_images_content(server, tmp_path, gcs, place):
    root = f"{gcs if place == 'bucket' else tmp_path}/photos"
    colours = {"a": "red", "b": "blue", "c": "green", "copy": "red"}
    for name, colour in colours.items():
        storage.write(f"{root}/{name}.png", square(colour))
    storage.write(f"{root}-private/a.png", RED)
    table = [{"image": f"{name}.png", "prompt": f"q{number}"} for number in range(5) for name in colours]
    refused = [
        "missing.png",
        "../photos-private/a.png",
        f"{root}/../photos-private/a.png",
        f"{root}-private/a.png",
    ]
    table += [{"image": name, "prompt": "q0"} for name in (f"{root}/a.png", *refused)]
    options = {"endpoint": server.url, "image_columns": "image", "image_root": root, "max_in_flight": 1}
    job = write_jsonl(tmp_path / "in.jsonl", table), tmp_path / "out.jsonl"

    report = run_job(*job, **options, checkpoint_path=tmp_path / "kept")
    assert (report["requests"], report["duplicate_rows"], report["error_rows"]) == (15, 6, 4)
    assert len(list(itertools.groupby(text.split()[0] for text in described(server)))) == 3
    assert {row["image"] for row in read_jsonl(job[1]) if row["model_output_error"]} == set(refused)

    server.requests.clear()
    storage.write(f"{root}/b.png", square("yellow"))
    run_job(*job, **options, checkpoint_path=tmp_path / "kept")
    assert sorted(described(server)) == [f"yellow q{number}" for number in range(5)]


def test_an_image_is_read_only_when_there_is_room_to_send_it(generate, server, root, monkeypatch):
    def replace_the_image(body, request):
        if described(server):
            (root / "red.png").write_bytes(BLUE)
        return answer_with_colours(body, request)

    monkeypatch.setattr(lazy, "MAX_HELD_BYTES", 1)
    monkeypatch.setattr(lazy, "_LOADS_AT_ONCE", 1)
    server.intercept = replace_the_image
    table = [{"image": "red.png", "prompt": f"q{number}"} for number in range(4)]
    rows = generate(table, image_columns="image", image_root=root)

    assert [row["model_output"][:3] for row in rows if row["model_output"]] == ["red"]
    assert sum("has changed since" in str(row["model_output_error"]) for row in rows) == 3


def test_a_hugging_face_table_serves_several_prompts(server, tmp_path):
    images = [{"bytes": data, "path": "a.png"} for data in (RED, BLUE)]
    pq.write_table(pa.table({"image": images, "backs": [[BLUE], []], "id": [0, 1]}), tmp_path / "in.parquet")
    prompts = {
        "front": {"prompt_template": "Which?"},
        "both": {"prompt_template": "Both?", "image_columns": ["image", "backs"]},
        "label": {
            "prompt_template": "Is it so? no",
            "output_choices": "yes,no",
            "choice_probabilities": True,
        },
        "plain": {"prompt_template": "Row {{ id }}", "image_columns": None},
    }
    options = {"prompts": prompts, "image_columns": "image", "image_root": tmp_path}
    run_job(tmp_path / "in.parquet", f"delta:{tmp_path}/out", endpoint=server.url, **options)

    rows = sorted(read_delta(tmp_path / "out"), key=lambda row: row["id"])
    assert [[row[name] for name in ("image", *prompts)] for row in rows] == [
        [images[0], "red Which?", "red blue Both?", "no", "Row 0"],
        [images[1], "blue Which?", "blue Both?", "no", "Row 1"],
    ]
    assert {"red Is it so? no", "blue Is it so? no"} < set(described(server))


def test_a_stream_takes_images(server, root, tmp_path):
    messages = [{"image": ["red.png", "more/blue.bmp"]}, {"image": RED_BASE64}, {"image": "../a.png"}]
    options = {"model_name": stand_in.MODEL, "endpoint": server.url, "image_root": root, **ASK}
    run_stream(messages, output_table=f"delta:{tmp_path}/out", **options)

    answers = {row["model_output_row_id"]: row["model_output"] for row in read_delta(tmp_path / "out")}
    assert answers == {"0": "red blue Which?", "1": "red Which?", "2": None}


def test_a_plan_counts_rows_by_their_images(tmp_path, root):
    model = word_model(tmp_path / "model", {"preprocessor_config.json": {}})
    table = [{"image": name} for name in ("red.png", "./red.png", "more/blue.bmp", "missing.png")]
    plan = beam_llm.plan(table, model, **ASK, image_root=root)

    assert (plan.requests, plan.duplicate_rows, plan.invalid_rows) == (2, 1, 1)
    assert "user <image " in plan.example


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_columns": "image"}, "takes no images"),
        ({"image_columns": "image", "api": "completions"}, "image_columns would do nothing"),
        ({"image_columns": "image", "image_root": "/dev/null"}, "image_root: .* is not a folder"),
        (
            {"image_columns": "image", "image_hosts": "https://localhost/"},
            "image_hosts: expected whole names",
        ),
        ({"image_columns": "image", "truncate_column": "prompt"}, "only the server can count"),
        ({"image_hosts": "localhost"}, "image_hosts would do nothing without image_columns"),
        ({"image_root": ".", "messages_column": "prompt"}, "image_root would do nothing without image_hosts"),
        ({"image_root": ".", "prompts": json.dumps({"a": {}})}, "image_root would do nothing"),
    ],
)
def test_a_wrong_setting_is_refused_at_launch(tmp_path, options, message):
    with pytest.raises(beam_llm.ConfigurationError, match=message):
        beam_llm.plan([{"image": RED, "prompt": "Which?"}], word_model(tmp_path / "model"), **options)
