"""Pretrained models as functions of frames: transformers vision models and diffusers autoencoders.

No code from a model's repository ever runs, and both libraries read weights as safetensors or with `weights_only`.
"""

import importlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from rl_prep.core.arrays import Json
from rl_prep.core.errors import HubError, OptionError, RlPrepError
from rl_prep.core.messages import count, listing

_KINDS = "Give a transformers vision model or a diffusers autoencoder, or call the model in a function of your own."

# The pixels that each of diffusers' autoencoders of single frames takes. Their configurations do not say.
_PIXELS = {
    "AsymmetricAutoencoderKL": "symmetric",
    "AutoencoderDC": "symmetric",
    "AutoencoderKL": "symmetric",
    "AutoencoderKLFlux2": "symmetric",
    "AutoencoderKLHunyuanImage": "symmetric",
    "AutoencoderKLTemporalDecoder": "symmetric",
    "AutoencoderRAE": "unit",
    "AutoencoderTiny": "symmetric",
    "ConsistencyDecoderVAE": "symmetric",
    "VQModel": "symmetric",
}


class Encoder(ABC):
    """Turns a batch with `pixel_values` [B, 1, C, H, W], as uint8 on the CPU, into a tensor [B, ...] on the device."""

    def __init__(self, name: str, network: Any, device: torch.device, channels: int) -> None:
        self._name, self._device, self._channels = name, device, channels
        self._network = network.to(device).eval().requires_grad_(False)

    def __call__(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        frames = batch["pixel_values"][:, 0]
        if frames.shape[1] != self._channels:
            raise OptionError(
                f"{self._name} takes frames with {count(self._channels, 'channel')}, but these have {frames.shape[1]}. "
                "Choose another camera or model, or convert the frames in a function of your own."
            )
        return self._encode(frames)

    @abstractmethod
    def _encode(self, frames: torch.Tensor) -> torch.Tensor:
        """`frames` is [B, C, H, W]."""


class _VisionModel(Encoder):
    def __init__(self, model: str, device: torch.device) -> None:
        transformers = _library("transformers")
        network, loaded = transformers.AutoModel.from_pretrained(
            model, dtype=torch.float32, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
        tower = getattr(network, "vision_model", network)
        if tower.main_input_name != "pixel_values":
            raise OptionError(f"{model} is a {type(network).__name__}, which does not take frames. {_KINDS}")
        if hasattr(tower.config, "mask_ratio"):
            raise OptionError(
                f"{model} hides and shuffles patches at random, so a frame has no one latent. "
                "Choose another model, or call this one in a function of your own."
            )
        # Classifiers are saved without the pooler, which comes after the last hidden state.
        _check_weights(model, [key for key in loaded["missing_keys"] if "pooler" not in key.split(".")])
        super().__init__(model, tower, device, getattr(tower.config, "num_channels", 3))
        self._processor = transformers.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)

    def _encode(self, frames: torch.Tensor) -> torch.Tensor:
        inputs = self._processor(images=list(frames.numpy()), input_data_format="channels_first", return_tensors="pt")
        hidden: torch.Tensor = self._network(**inputs.to(self._device)).last_hidden_state
        return hidden


class _Autoencoder(Encoder):
    def __init__(self, model: str, device: torch.device, config: Json, subfolder: str | None = None) -> None:
        diffusers, class_name = _library("diffusers"), str(config.get("_class_name"))
        kind = getattr(diffusers, class_name, None)
        if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin) and hasattr(kind, "encode")):
            raise OptionError(f"{model} is a {class_name}, which is not one of diffusers' autoencoders. {_KINDS}")
        if class_name not in _PIXELS:
            raise OptionError(
                f"{model} is a {class_name}, which is not known to encode single frames, nor from which range of "
                f"pixels. Call it in a function of your own. Those that are known: {listing(_PIXELS, 20)}."
            )
        self._is_symmetric = _PIXELS[class_name] == "symmetric"
        network, loaded = getattr(diffusers, class_name).from_pretrained(
            model, subfolder=subfolder, output_loading_info=True
        )
        _check_weights(model, loaded["missing_keys"])
        super().__init__(model, network, device, config.get("in_channels", 3))

    def _encode(self, frames: torch.Tensor) -> torch.Tensor:
        """A Gaussian's means and then its log-variances, along the channels. Other latents come as they are."""
        levels = frames.to(self._device).float()
        encoded = self._network.encode(levels / 127.5 - 1 if self._is_symmetric else levels / 255, return_dict=False)[0]
        parameters: torch.Tensor = encoded if isinstance(encoded, torch.Tensor) else encoded.parameters
        return parameters


def open_encoder(model: str, device: torch.device) -> Encoder:
    """`model` is a Hub id or a folder. Of a diffusers pipeline, only the `vae` is loaded."""
    with _loading(model):
        if (config := _config(model, "config.json")) and "_class_name" in config:
            return _Autoencoder(model, device, config)
        if config and "model_type" in config:
            return _VisionModel(model, device)
        if config := _config(model, "vae/config.json"):
            return _Autoencoder(model, device, config, "vae")
    raise OptionError(f"{model} has no config.json of transformers or diffusers, and no vae/config.json. {_KINDS}")


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise OptionError(
            f'This model needs {name}, which cannot be imported ({error}). Install it with pip install ".[encode]".'
        ) from error


def _config(model: str, name: str) -> Json | None:
    path = Path(model, name) if Path(model).is_dir() else _download(model, name)
    return dict(json.loads(path.read_bytes())) if path and path.is_file() else None


def _download(model: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise OptionError(f"The model {model} is neither a folder nor a Hub id such as owner/name.") from error
    except errors.RepositoryNotFoundError as error:
        raise HubError(
            f"The model {model} is no folder here, and the Hub does not give it. Check the name. "
            "If it is private or gated, ask for access and run `hf auth login`."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        if isinstance(try_to_load_from_cache(model, "vae/config.json"), str):
            return None  # a pipeline that is in the cache works offline, too
        raise HubError(
            f"The model {model} is no folder here, is not in the cache, and could not be had from the Hub. "
            "Check the name and the connection."
        ) from error


def _check_weights(model: str, missing: list[str]) -> None:
    if missing:
        raise OptionError(
            f"{model} lacks the weights {listing(sorted(missing), 3)}, so its latents would be random. "
            "Get or save the model again, or load it in a function of your own."
        )


@contextmanager
def _loading(model: str) -> Iterator[None]:
    """Name the model in any error that the libraries raise over it. They raise all kinds."""
    try:
        yield
    except RlPrepError:
        raise
    except Exception as error:
        if missing := re.search(r"\b(torchvision|timm)\b(?!/)", str(error), re.IGNORECASE):
            package = missing[0].lower()
            if find_spec(package) is None:
                raise OptionError(
                    f"The model {model} needs {package}. Install it with `pip install {package}`."
                ) from error
        # The first line is the cause. Later ones advise trusting the repository, which is no option here.
        detail = (str(error).strip().splitlines() or [""])[0][:400]
        raise OptionError(
            f"Cannot load the model {model} ({type(error).__name__}: {detail})",
            "It needs its configuration, its weights and, for transformers, its image processor. "
            "Code that comes with a model is never run; to trust it, load the model in a function of your own.",
        ) from error
