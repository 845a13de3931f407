"""Hugging Face causal language models and PEFT adapters, built from a small configuration."""

import numpy as np
import pytest

pytest.importorskip("peft")

import peft
import torch
import transformers

import errbar.torch as ebt


@pytest.fixture
def model():
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5
    )
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def batch():
    tokens = torch.randint(20, (16, 6))
    mask = torch.arange(6) < torch.randint(2, 7, (16, 1))
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def split_labels(batch):
    return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]


@pytest.mark.parametrize("subset", ["all", "last-layer", ["lm_head"]])
def test_nll_at_the_mode_is_the_hugging_face_loss(model, batch, subset, tmp_path):
    method = "laplace:prior_precision=1e10"
    posterior = ebt.fit(model, batch, method, subset=subset, random_state=0)
    posterior.save(tmp_path / "posterior.safetensors")
    inputs, labels = split_labels(batch)
    dist = ebt.load(tmp_path / "posterior.safetensors", model).predict_dist(inputs)
    assert dist.epistemic.shape == labels.shape
    assert dist.compute_nll(labels) == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    assert posterior.posterior.row_count == (labels[:, 1:] >= 0).sum()
    kinds = {block.name: block.kind for block in posterior.network.blocks}
    assert kinds["transformer.h.0.attn.c_attn" if subset == "all" else "lm_head"] == "dense"


def test_last_layer_samples_keep_the_tied_embedding(model, batch):
    sample = ebt.fit(model, batch, subset="last-layer").sample_networks(1)[0]
    assert torch.equal(sample.transformer.wte.weight, model.transformer.wte.weight)
    assert not torch.equal(sample.lm_head.weight, model.lm_head.weight)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_lora_adapters_train_on_shifted_labels(model, batch):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    adapted, (inputs, labels) = peft.get_peft_model(model, config).eval(), split_labels(batch)
    method = "laplace:epochs=30:prior_precision=1:prediction=sampled"
    posterior = ebt.fit(adapted, batch, method, random_state=0)
    assert all("lora" in name for name in posterior.moments())
    dist = posterior.predict_dist(inputs)
    assert dist.compute_nll(labels) < adapted(**batch).loss.item() - 0.1
    assert np.all(dist.epistemic[labels >= 0] > 0)
