"""Small random sentence-transformers models, in each layout that the library loads."""

import json
import shutil

import pytest
import torch
import transformers

from quantmill.checkpoint import quantize_checkpoint

from tests.checkpoint.outputs.card_code import run_card_code
from tests.support.models import assert_rejected, compute_relative_error, write_files

TEXTS = ["a b c", "c d", "e"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    directory, tokens = tmp_path_factory.mktemp("bert"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"]
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    return directory


def save_model(bert, directory, in_subdirectory=False):
    # The import takes seconds, so it is not done during collection.
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(bert))
    transformer.save_in_root = not in_subdirectory
    router = modules.Router.for_query_document([modules.Dense(16, 8)], [modules.Dense(16, 8)])
    model = SentenceTransformer(modules=[transformer, modules.Pooling(64, "cls"), modules.Dense(64, 16), router])
    model.save(str(directory), create_model_card=False)
    assert (directory / "0_Transformer").exists() == in_subdirectory
    return model


def assert_embeddings_agree(actual_model, expected_model):
    for method in ("encode_query", "encode_document"):
        actual, expected = (
            getattr(model, method)(TEXTS, convert_to_tensor=True) for model in (actual_model, expected_model)
        )
        assert compute_relative_error(actual, expected) < 0.02


@pytest.mark.parametrize(
    ("in_subdirectory", "options"),
    [(False, {}), (True, {}), (False, {"dtype": "bfloat16"}), (False, {"format": "native"})],
)
def test_output_embeds_like_the_source(bert, tmp_path, in_subdirectory, options):
    original = save_model(bert, tmp_path / "in", in_subdirectory)
    report = quantize_checkpoint(tmp_path / "in", tmp_path / "out", "int8", **options)
    assert report["excluded_files"] == []
    assert any("copied as they are: 2_Dense/model.safetensors, 3_Router/" in note for note in report["notes"])
    assert_embeddings_agree(run_card_code(tmp_path / "out"), original)


@pytest.mark.full
def test_router_of_transformers_is_rejected_with_advice_that_works(bert, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    routes = ([modules.Transformer(str(bert)), modules.Pooling(64)] for _ in range(2))
    original = SentenceTransformer(modules=[modules.Router.for_query_document(*routes)])
    original.save(str(source := tmp_path / "in"), create_model_card=False)
    assert_rejected("quantize each of its transformer directories", tmp_path, source, tmp_path / "out")
    shutil.copytree(source, tmp_path / "out", ignore=shutil.ignore_patterns("*_Transformer"))
    for name in ("query_0_Transformer", "document_0_Transformer"):
        quantize_checkpoint(source / name, tmp_path / "out" / name, "int8")
    assert_embeddings_agree(SentenceTransformer(str(tmp_path / "out")), original)


def test_module_list_without_the_transformer_is_rejected(bert, tmp_path):
    save_model(bert, source := tmp_path / "in", in_subdirectory=True)
    write_files(source, {"modules.json": json.loads((source / "modules.json").read_text())[1:]})
    assert_rejected("must list a module with the path '0_Transformer'", tmp_path, source, tmp_path / "out")
