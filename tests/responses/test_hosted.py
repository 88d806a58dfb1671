import base64
import os

import pytest

from workflow import InputError, InvalidAnswer
from workflow.testing import call, code_interpreter, file_search, say, web_search

HOSTED = [
    {"type": "file_search", "vector_store_ids": ["vs_1"]},
    {"type": "web_search"},
    {"type": "code_interpreter", "container": {"type": "auto"}},
]
PASSAGE = {"file_id": "file_1", "filename": "rules.md", "text": "Thirty days", "score": 0.9}
CITATION = {"type": "file_citation", "file_id": "file_1", "filename": "rules.md", "index": 0}


@pytest.mark.parametrize("delivery", ["plain", "stream"])
def test_what_hosted_tools_found_is_stored_replayed_and_given_to_the_validator(chat, delivery):
    def cited(answer, task):
        if not {each.get("file_id") for each in task.citations} & {PASSAGE["file_id"]}:
            raise InvalidAnswer(f"Cite one of {len(task.retrieved)} sources")

    found = [file_search("returns", [PASSAGE]), web_search("law", ["https://example.com"]), code_interpreter("1", "1")]
    annotations = [CITATION, {"type": "novel_citation", "shelf": 3}]
    script = [[*found, say("Thirty days")], say("Thirty days", annotations=annotations)]
    chat.run(script, tools=HOSTED, validator=cited, delivery=delivery)
    task = chat.engine.get("t")
    assert (task.citations, task.retrieved) == (annotations, [PASSAGE, {"type": "url", "url": "https://example.com"}])
    assert task.items[2]["outputs"] == [{"type": "logs", "logs": "1"}]
    *replayed, repair = chat.server.requests[1]["input"][1:]
    assert replayed == chat.server.generations[0]["output"] and "Cite one of 2 sources" in repair["content"]


def test_a_search_that_found_nothing_retrieves_and_cites_nothing(chat):
    task = chat.run([[file_search("returns"), say("No idea")]], tools=HOSTED)
    assert (task.retrieved, task.citations, task.items[0]["results"]) == ([], [], [])


def test_a_file_is_sent_on_every_turn_and_stored_once(stored, tmp_path):
    content = os.urandom(300_000)
    for name in ("報告.pdf", "photo.webp", "plan.svg"):
        (tmp_path / name).write_bytes(content if name.endswith("pdf") else b"picture")
    stored.start([call("lookup", order="1"), say("done")])
    stored.again("Read", id="t", files=[tmp_path / "報告.pdf", str(tmp_path / "photo.webp"), tmp_path / "plan.svg"])
    stored.again("More", follows="t")
    encoded = base64.b64encode(content).decode()
    assert [body["input"][0]["content"] for body in stored.server.requests] == 3 * [
        [
            {"type": "input_text", "text": "Read"},
            {"type": "input_file", "filename": "報告.pdf", "file_data": f"data:application/pdf;base64,{encoded}"},
            {"type": "input_image", "image_url": "data:image/webp;base64,cGljdHVyZQ==", "detail": "auto"},
            {"type": "input_file", "filename": "plan.svg", "file_data": "data:image/svg+xml;base64,cGljdHVyZQ=="},
        ]
    ]
    assert stored.everything_stored().count(encoded) == 1


def test_files_that_cannot_be_sent_are_refused_with_nothing_stored(chat, tmp_path):
    chat.start([say("done")])
    (tmp_path / "empty.txt").touch()
    with (tmp_path / "half.bin").open("wb") as half:
        half.truncate(25_000_001)
    cases = [
        (tmp_path / "gone.pdf", "Cannot read .*gone.pdf"),
        ([tmp_path], "Cannot read"),
        ([tmp_path / "empty.txt"], "is empty"),
        ([tmp_path / "half.bin"] * 2, "over 50,000,000 bytes"),
        (["a\x00"], "not a path"),
        ([3], "not a path"),
        (3, "list of paths"),
    ]
    for files, words in cases:
        with pytest.raises(InputError, match=words):
            chat.again(files=files)
    assert chat.engine.list() == []


def test_a_files_type_follows_its_extension_in_any_case_unless_it_is_compressed(chat, tmp_path):
    files = [tmp_path / name for name in ("SCAN.JPG", "scan.png.gz", "notes")]
    for file in files:
        file.write_bytes(b"abc")
    chat.start([say("done")]).run(chat.agent, [{"role": "developer", "content": "Read"}], files=files)
    given, attached = chat.server.requests[0]["input"]
    assert given == {"role": "developer", "content": "Read"}
    assert [part.get("image_url") or part["file_data"] for part in attached["content"]] == [
        "data:image/jpeg;base64,YWJj",
        *["data:application/octet-stream;base64,YWJj"] * 2,
    ]


def test_citations_are_those_of_the_answer_and_not_of_commentary_beside_it(chat):
    aside = say("Also", "commentary", [CITATION | {"file_id": "other"}])
    task = chat.run([[aside, say("Thirty days", "final_answer", [CITATION]), aside]], tools=HOSTED)
    assert (task.answer, task.citations) == ("Thirty days", [CITATION])
