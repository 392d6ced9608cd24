"""A pretrained sentence encoder in Keras."""

import keras
import numpy as np
import torch
import transformers

import irconv

SENTENCES = ["A cat sleeps on the sofa.", "The kitten naps.", "Interest rates rose again in May."]


def test_minilm_loads_in_keras_with_no_custom_layer(download, tmp_path):
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    report = irconv.build(folder, "keras", tmp_path / "minilm")
    assert report.verification.status == "passed"
    assert report.custom_layers == []
    assert [port.name for port in report.outputs] == ["last_hidden_state", "pooler_output"]
    assert any("1_Pooling" in note for note in report.verification.notes)

    model = keras.saving.load_model(report.folder / "model.keras")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(folder)(**tokens)
    mask = tokens["attention_mask"].numpy()
    states, pooled = map(np.asarray, model([tokens["input_ids"].numpy(), mask]))
    np.testing.assert_allclose(states, expected.last_hidden_state, atol=1e-4)
    np.testing.assert_allclose(pooled, expected.pooler_output, atol=1e-4)

    # The pooling of docs/hugging-face.md.
    vectors = (states * mask[..., None]).sum(1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3
