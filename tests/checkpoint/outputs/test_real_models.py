"""Published models, quantized and then used through the entry points that their cards name."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from quantmill.checkpoint import quantize_checkpoint

from tests.checkpoint.outputs.card_code import run_card_code

pytestmark = [pytest.mark.full, pytest.mark.parametrize("scheme", ["int8", "int4"])]

QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "Berlin is well known for its museums.",
    "The cat sleeps on the sofa.",
    "Photosynthesis converts light into chemical energy.",
]
# Synthesized by eSpeak NG, at 16 kHz.
SPEECH_FILE, TRANSCRIPT = Path(__file__).with_name("speech.wav"), "name is John. I would like to"


def quantize_model(model_id, directory, scheme, **options):
    """Returns the model that the code of the output's card loads."""
    quantize_checkpoint(model_id, directory, scheme, **options)
    metadata = ModelCard.load(directory / "README.md").data
    assert (metadata.base_model, metadata.base_model_relation, metadata.license) == (
        model_id,
        "quantized",
        "apache-2.0",
    )
    return run_card_code(directory)


def test_sentence_transformer_embeds_like_the_original(tmp_path, scheme):
    from sentence_transformers import SentenceTransformer

    model_id = "sentence-transformers/all-MiniLM-L6-v2"
    models = quantize_model(model_id, tmp_path / "out", scheme), SentenceTransformer(model_id)
    actual, expected = (model.encode([QUERY, *PASSAGES]) for model in models)
    # The model's last module normalizes, so these are cosines.
    cosines = (actual * expected).sum(axis=1)
    print(f"smallest cosine {cosines.min():.4f}")
    assert cosines == pytest.approx(1, abs={"int8": 0.002, "int4": 0.1}[scheme])
    assert list(np.argsort(-actual[1:] @ actual[0])[:2]) == [0, 1]


def test_cross_encoder_ranks_like_the_original(tmp_path, scheme):
    from sentence_transformers import CrossEncoder

    model_id = "cross-encoder/ms-marco-MiniLM-L6-v2"
    models = quantize_model(model_id, tmp_path / "out", scheme), CrossEncoder(model_id)
    actual, expected = (model.predict([(QUERY, passage) for passage in PASSAGES]) for model in models)
    print(f"scores {actual}, originally {expected}")
    assert actual == pytest.approx(expected, abs={"int8": 0.1, "int4": 0.5}[scheme])
    assert list(np.argsort(-actual)[:2]) == list(np.argsort(-expected)[:2])


def test_whisper_transcribes_like_the_original(tmp_path, scheme):
    from scipy.io import wavfile

    model_id, output = "openai/whisper-tiny", tmp_path / "out"
    model, processor = quantize_model(model_id, output, scheme), transformers.AutoProcessor.from_pretrained(output)
    sampling_rate, samples = wavfile.read(SPEECH_FILE)
    audio = samples.astype(np.float32) / 32768
    features = processor(audio, sampling_rate=sampling_rate, return_tensors="pt").input_features
    generated = processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)[0]
    actual, expected = (
        transformers.pipeline("automatic-speech-recognition", str(path))(audio, generate_kwargs={"language": "en"})[
            "text"
        ]
        for path in (output, model_id)
    )
    print(f"{generated!r} and {actual!r}, originally {expected!r}")
    assert all(TRANSCRIPT in text for text in (generated, actual, expected))
    assert scheme == "int4" or actual == expected


def test_vit_classifies_like_the_original(tmp_path, scheme):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    model_id, output = "google/vit-base-patch16-224", tmp_path / "out"
    assert isinstance(quantize_model(model_id, output, scheme), transformers.ViTForImageClassification)
    images = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    actual, expected = (
        [labels[0] for labels in transformers.pipeline("image-classification", str(path))(images)]
        for path in (output, model_id)
    )
    print(f"{actual}, originally {expected}")
    tolerance = {"int8": 0.04, "int4": 0.15}[scheme]
    assert actual == [entry | {"score": pytest.approx(entry["score"], abs=tolerance)} for entry in expected]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_flan_t5_generates_like_the_original(tmp_path, scheme, dtype):
    model_id, output = "google/flan-t5-small", tmp_path / "out"
    model = quantize_model(model_id, output, scheme, dtype=dtype)
    original = transformers.T5ForConditionalGeneration.from_pretrained(model_id)
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    prompts = ["translate English to German: How old are you?", "Is this review positive or negative? I loved it."]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    actual, expected = (candidate.generate(**inputs, max_new_tokens=12) for candidate in (model, original))
    with torch.no_grad():
        logits = [candidate(**inputs, decoder_input_ids=expected).logits.float() for candidate in (model, original)]
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=values) for values in reversed(logits))
    ).mean()
    texts = [tokenizer.batch_decode(tokens, skip_special_tokens=True) for tokens in (actual, expected)]
    print(f"KL {divergence:.4f}; {texts[0]}, originally {texts[1]}")
    assert divergence < {"int8": 0.01, "int4": 0.3}[scheme]
    assert texts[0][1] == texts[1][1]
    assert scheme == "int4" or texts[0] == texts[1]
