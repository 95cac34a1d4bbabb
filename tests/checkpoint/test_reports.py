"""The manifest and the report page of an output."""

import hashlib
import json
from html.parser import HTMLParser

import pytest
import torch

import quantmill as qm
from quantmill.checkpoint import inspect_checkpoint, quantize_checkpoint
from quantmill.checkpoint.publishing.error_chart import render_error_chart
from quantmill.checkpoint.publishing.manifest import UNPUBLISHED_KEYS

from tests.support.helpers import make_weights


class PageParser(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_manifest_has_options_versions_and_checksums(llama, tmp_path):
    report = quantize_checkpoint(llama, tmp_path / "q", "int8", keep="*.0.mlp", overrides={"*.o_proj": "fp8"})
    manifest = json.loads((tmp_path / "q/quantmill.json").read_text())
    assert {key: manifest[key] for key in report.keys() - UNPUBLISHED_KEYS}.items() <= report.items()
    assert (manifest["scheme"], manifest["keep"], manifest["overrides"]) == ("int8", ["*.0.mlp"], {"*.o_proj": "fp8"})
    assert manifest["libraries"]["torch"] == torch.__version__
    files = [file for file in (tmp_path / "q").iterdir() if file.name != "quantmill.json"]
    assert manifest["sha256"] == {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def test_verify_names_every_file_that_changed_or_is_missing(llama, tmp_path):
    quantize_checkpoint(llama, output := tmp_path / "q", shard_bytes=100_000)
    (output / "notes.txt").touch()
    assert inspect_checkpoint(output, verify=True)["verified"]["added"] == ["notes.txt"]
    first, second, *_ = sorted(output.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-4] + b"rot!")
    second.unlink()
    (output / "model.safetensors").touch()
    with pytest.raises(qm.QuantmillError, match=f"{second.name} is missing\n.*{first.name} has changed.*\n.*was added"):
        inspect_checkpoint(output, verify=True)
    with pytest.raises(qm.QuantmillError, match="only outputs of quantmill have one"):
        inspect_checkpoint(llama, verify=True)


def test_single_file_output_has_sidecar_reports(tmp_path):
    qm.save_file({"w": make_weights(8, 128)}, tmp_path / "in")
    quantize_checkpoint(tmp_path / "in", output := tmp_path / "out")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in", "out", "out.quantmill.html", "out.quantmill.json"]
    assert inspect_checkpoint(output, verify=True)["verified"]["checked"]
    output.write_bytes(output.read_bytes()[:-4] + b"rot!")
    with pytest.raises(qm.QuantmillError, match="out has changed"):
        inspect_checkpoint(output, verify=True)


def test_report_page_is_self_contained_and_shows_errors_and_notes(llama, tmp_path):
    report = quantize_checkpoint(llama, tmp_path / "q")
    page = PageParser((tmp_path / "q/quantmill.html").read_text())
    assert (page.tags.count("circle"), page.tags.count("polyline")) == (14, 7)
    assert not {"src", "href"} & page.attributes
    worst = page.texts[page.texts.index("Worst layers") :]
    assert next(text for text in worst if text.startswith("model.")) == report["worst_tensor"]
    assert {"an embedding", "a norm", "block 64, since 128 does not divide 192 inputs"} <= set(page.texts)


def test_report_page_escapes_names_and_patterns(tmp_path):
    name = '<script>x</script>.0."><img src=x>'
    qm.save_file(
        {name: make_weights(8, 128), "<b>.1.<i>": make_weights(8, 128), "<u>": make_weights(8)}, tmp_path / "<em>"
    )
    quantize_checkpoint(tmp_path / "<em>", tmp_path / "out", keep="<u>")
    page = PageParser((tmp_path / "out.quantmill.html").read_text())
    assert not {"script", "img", "b", "i", "u", "em"} & set(page.tags)
    assert {name, "matches <u>"} <= set(page.texts)


@pytest.mark.parametrize("error", [0.0, 1e-12, 0.1, 3.0])
def test_chart_limits_point_count_and_shows_maximum_error(error):
    errors = {f"layers.{index // 20}.kind{index % 20}.weight": error / 2 for index in range(20_000)}
    page = PageParser(render_error_chart(errors | {"layers.777.kind9.weight": error}))
    assert page.tags.count("circle") <= 2000
    assert not error or f"layers.777.kind9.weight: {error:.2%}" in page.texts
