"""Tiny models with random weights, saved as their libraries save them."""

import json
import sys
from importlib.util import find_spec

import diffusers
import numpy as np
import pytest
import torch
import transformers
from episodes import everything
from PIL import Image
from safetensors.torch import load_file, save_file

import rl_prep
from rl_prep import RlPrepError, Windows

TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VISION = {**TOWER, "image_size": 16, "patch_size": 8}
TEXT = {**TOWER, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
BLOCKS = {"block_out_channels": (4,), "norm_num_groups": 2, "latent_channels": 2}
VISION_MODELS = {
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VISION)),
    "classifier": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
    "clip": lambda: transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION)),
    "siglip": lambda: transformers.SiglipModel(transformers.SiglipConfig(text_config=TEXT, vision_config=VISION)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def save_vision(model, folder):
    model.eval().save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0.1, 0.2, 0.3]}
    (folder / "preprocessor_config.json").write_text(json.dumps({**processor, "image_std": [0.5] * 3, "resample": 2}))
    return model


def preprocessed(frames):
    resized = [Image.fromarray(frame.permute(1, 2, 0).numpy()).resize((16, 16), Image.BILINEAR) for frame in frames]
    return ((torch.from_numpy(np.stack(resized)) / 255 - torch.tensor([0.1, 0.2, 0.3])) / 0.5).permute(0, 3, 1, 2)


def latents(store, model, tmp_path):
    """Those of all windows of two frames, padding included."""
    derived = rl_prep.derive(store, tmp_path / "derived", name="latents", model=str(model))
    return everything(derived, Windows(context=1, obs=["latents"]))["observations"].flatten(0, 1)


def frames(store):
    return everything(store, Windows(context=1))["pixel_values"].flatten(0, 1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", VISION_MODELS)
def test_a_vision_model_gives_its_last_hidden_state(store, folder, tmp_path, kind):
    model = save_vision(VISION_MODELS[kind](), folder)
    tower = getattr(model, "vision_model", model.base_model)
    assert_close(latents(store, folder, tmp_path), tower(preprocessed(frames(store))).last_hidden_state)


@pytest.mark.parametrize("subfolder", ["", "vae"])
def test_an_autoencoder_gives_its_distribution(store, folder, tmp_path, subfolder):
    model = diffusers.AutoencoderKL(**BLOCKS).eval()
    model.save_pretrained(folder / subfolder)
    expected = model.encode(frames(store) / 255 * 2 - 1).latent_dist
    assert_close(latents(store, folder, tmp_path), torch.cat([expected.mean, expected.logvar], 1))


def test_an_autoencoder_without_a_distribution_gives_its_latents(store, folder, tmp_path):
    model = diffusers.VQModel(**BLOCKS).eval()
    model.save_pretrained(folder)
    assert_close(latents(store, folder, tmp_path), model.encode(frames(store) / 255 * 2 - 1).latents)


def test_an_autoencoder_gets_the_range_that_its_class_takes(store, folder, tmp_path):
    encoder = {"encoder_hidden_size": 64, "encoder_num_hidden_layers": 1, "encoder_input_size": 28}
    decoder = {"decoder_hidden_size": 8, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 1}
    model = diffusers.AutoencoderRAE(**encoder, **decoder, decoder_intermediate_size=8).eval()
    model.save_pretrained(folder)
    assert_close(latents(store, folder, tmp_path), model.encode(frames(store) / 255).latent)


def test_an_autoencoder_whose_range_is_not_known_is_refused(store, folder, tmp_path):
    diffusers.AutoencoderKLKVAE(channels=32, num_enc_blocks=1, num_dec_blocks=1, ch_mult=(1,)).save_pretrained(folder)
    with pytest.raises(RlPrepError, match="range of pixels"):
        latents(store, folder, tmp_path)


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="It needs torchvision to be missing.")
def test_a_model_that_needs_torchvision_says_how_to_install_it(store, folder, tmp_path):
    transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**VISION)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "DINOv3ViTImageProcessorFast"})
    )
    with pytest.raises(RlPrepError, match="`pip install torchvision`"):
        latents(store, folder, tmp_path)


def test_other_weights_are_noticed(store, folder, tmp_path):
    diffusers.AutoencoderKL(**BLOCKS).save_pretrained(folder)
    assert torch.equal(latents(store, folder, tmp_path), latents(store, folder, tmp_path))
    diffusers.AutoencoderKL(**BLOCKS).save_pretrained(folder)
    with pytest.raises(RlPrepError, match="overwrite"):
        latents(store, folder, tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: transformers.BertModel(transformers.BertConfig(**TEXT)), "BertModel, which does not take frames"),
        (lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION)), "at random"),
        (lambda: diffusers.AutoencoderKL(in_channels=1, **BLOCKS), "with 1 channel, but these have 3"),
        (lambda: diffusers.DDPMScheduler(), "no config.json"),
        (lambda: diffusers.PriorTransformer(1, 2, 1, 2), "not one of diffusers' autoencoders"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(store, folder, tmp_path, make, message):
    make().save_pretrained(folder)
    with pytest.raises(RlPrepError, match=message):
        latents(store, folder, tmp_path)


def test_missing_weights_are_not_made_up(store, folder, tmp_path):
    save_vision(VISION_MODELS["dinov2"](), folder)
    weights = load_file(folder / "model.safetensors")
    save_file({key: value.clone() for key, value in weights.items() if key != "layernorm.bias"}, folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")
    with pytest.raises(RlPrepError, match=r"lacks the weights layernorm\.bias"):
        latents(store, folder, tmp_path)


def test_code_that_comes_with_a_model_is_not_run(store, folder, tmp_path):
    folder.mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(RlPrepError, match="never run"):
        latents(store, folder, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model", ["owner/absent", "./no/such/folder"])
def test_a_missing_model_is_named(store, hub, tmp_path, model):
    with pytest.raises(RlPrepError, match=f"The model {model} is"):
        latents(store, model, tmp_path)


def test_without_the_extra_the_error_says_how_to_install_it(store, folder, tmp_path, monkeypatch):
    diffusers.AutoencoderKL(**BLOCKS).save_pretrained(folder)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(RlPrepError, match=r'pip install "\.\[encode\]"'):
        latents(store, folder, tmp_path)
