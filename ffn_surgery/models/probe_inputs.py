"""Guesses at a small input for any model, from its forward signature and config."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ffn_surgery.runtime.forward import float_outputs

type Inputs = dict[str, Any]

_TOKENS = 12
_FRAMES = 64
_SAMPLES = 4000


def guesses(model: PreTrainedModel) -> Iterator[Inputs]:
    """The fullest come first, so that as many towers run as can."""
    maker = _Maker(model)
    for media in (*maker.images(), *maker.audio(), *maker.series(), {}):
        for text in maker.texts(media):
            if inputs := media | text:
                yield inputs | maker.decoder()
                if extras := maker.extras(inputs):
                    yield inputs | extras | maker.decoder()


def arguments_of(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _nested(value)


def _sides(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2:][0], size[-1])


class _Maker:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.config = model, model.config
        self.accepted = arguments_of(model.forward)
        self.generator = torch.Generator().manual_seed(0)

    def setting(self, *names: str, tower: str = "", default: Any = None) -> Any:
        """From the tower's own config if it has one, or else from any."""
        own = getattr(self.config, f"{tower}_config", None)
        configs = [
            *(_nested(own) if isinstance(own, PreTrainedConfig) else ()),
            *_nested(self.config),
        ]
        found = (vars(c).get(c.attribute_map.get(name, name)) for c in configs for name in names)
        return next((value for value in found if value is not None), default)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(*shape, generator=self.generator)

    def ids(self, **side: bool) -> Tensor:
        size = None
        with suppress(ValueError):
            size = getattr(self.config.get_text_config(**side), "vocab_size", None)
        size = size or self.setting("vocab_size", default=8)
        # The lowest and highest ids tend to be special tokens.
        return torch.randint(size // 4, max(size // 2, 1), (1, _TOKENS), generator=self.generator)

    def images(self) -> Iterator[Inputs]:
        def setting(*names: str, default: Any) -> Any:
            return self.setting(*names, tower="vision", default=default)

        if not self.accepted & {
            "pixel_values",
            "pixel_values_videos",
            "flattened_patches",
            "grid_thw",
        }:
            return
        sides = _sides(setting("image_size", "img_size", default=128))
        channels = setting("num_channels", "in_channels", default=3)
        patch_sides = _sides(setting("patch_size", default=16))
        patch = math.prod(patch_sides)
        if "flattened_patches" in self.accepted:
            width = setting("patch_embed_hidden_size", default=768)
            yield {
                "flattened_patches": torch.cat([torch.ones(1, 16, 2), self.noise(1, 16, width)], 2)
            }
        names = "pixel_values", "pixel_values_videos", "hidden_states"
        name = next((name for name in names if name in self.accepted), "pixel_values")
        for grid_name in self.accepted & {"image_grid_thw", "grid_thw"}:
            grid = {grid_name: torch.tensor([[1, 4, 4]])}
            yield grid | {
                name: self.noise(16, channels * setting("temporal_patch_size", default=1) * patch)
            }
            yield grid | {name: self.noise(16, channels, *patch_sides)}
        if "spatial_shapes" in self.accepted:
            mask = {"pixel_attention_mask": torch.ones(1, 16).int()}
            yield mask | {
                name: self.noise(1, 16, channels * patch),
                "spatial_shapes": torch.tensor([[4, 4]]),
            }
        frames = setting("num_frames", "frames_per_clip", default=1)
        for leading in dict.fromkeys([(1,), (1, frames), (1, 2)]):
            yield {name: self.noise(*leading, channels, *sides)}
            if "image_sizes" in self.accepted:
                yield {
                    name: self.noise(*leading, channels, *sides),
                    "image_sizes": torch.tensor([sides]),
                }

    def audio(self) -> Iterator[Inputs]:
        names = (
            "num_mel_bins",
            "input_feat_per_channel",
            "feature_projection_input_dim",
            "input_dim",
            "feature_size",
            "input_feat_size",
        )
        bins = self.setting(*names, tower="audio", default=80)
        if "input_features" in self.accepted:
            fixed = 2 * self.setting("max_source_positions", tower="audio", default=_FRAMES)
            masks = self.accepted & {"input_features_mask", "feature_attention_mask"}
            # Some stack their frames first, so the first layer's width is a guess too.
            layers = (m for m in self.model.modules() if isinstance(m, nn.Linear | nn.Conv1d))
            for width in dict.fromkeys([bins, *(m.weight.shape[1] for m in islice(layers, 1))]):
                shapes = {
                    (1, _FRAMES, width): _FRAMES,
                    (1, width, fixed): fixed,
                    (1, width, 200): 200,
                    (1, 1, _FRAMES, width): _FRAMES,
                }
                for shape, frames in shapes.items():
                    mask = torch.ones(1, frames).long()
                    yield {"input_features": self.noise(*shape)} | dict.fromkeys(masks, mask)
        if "input_values" in self.accepted:
            spectrogram = 1, self.setting("max_length", default=_FRAMES), bins
            for shape in ((1, _SAMPLES), spectrogram, (1, 1, _SAMPLES)):
                yield {"input_values": self.noise(*shape)}

    def series(self) -> Iterator[Inputs]:
        if "past_values" not in self.accepted:
            return
        steps = self.setting("context_length", default=_FRAMES) + max(
            self.setting("lags_sequence", default=[0])
        )
        if "past_time_features" in self.accepted:
            ahead, features = (
                self.setting("prediction_length", default=1),
                self.setting("num_time_features", default=0),
            )
            yield {
                "past_values": self.noise(1, steps),
                "past_observed_mask": torch.ones(1, steps),
                "past_time_features": self.noise(1, steps, features),
                "future_values": self.noise(1, ahead),
                "future_time_features": self.noise(1, ahead, features),
            }
        yield {"past_values": self.noise(1, steps, self.setting("num_input_channels", default=1))}
        yield {"past_values": self.noise(1, steps)}

    def texts(self, media: Inputs) -> Iterator[Inputs]:
        if "input_ids" in self.accepted:
            ids = self.ids(encoder=True)
            if media and (marks := self.placeholders(media)) is not None:
                ids = torch.cat([ids[:, :2], marks, ids[:, 2:]], 1)
                kinds = {"mm_token_type_ids": (ids == marks[0, 0]).long()}
                yield {"input_ids": ids} | (kinds if "mm_token_type_ids" in self.accepted else {})
            else:
                yield {"input_ids": ids}
                if type(self.model).__name__.endswith("MultipleChoice"):
                    yield {"input_ids": torch.stack([ids, ids.flip(1)], 1)}
                # A classifier on an encoder-decoder reads at the end-of-text token.
                if isinstance(end := self.setting("eos_token_id"), int):
                    yield {"input_ids": torch.cat([ids, torch.full_like(ids[:, :1], end)], 1)}
        yield {}

    def placeholders(self, media: Inputs) -> Tensor | None:
        """A token for each vector that the image or the clip becomes, where the text needs them."""
        kind = "audio" if media.keys() & {"input_features", "input_values"} else "image"
        names = [f"{each}_token_{end}" for each in (kind, "video") for end in ("id", "index")]
        if (token := self.setting(*names[:2]) or self.setting(*names[2:])) is None:
            return None
        frames = media["pixel_values"].shape[1:-3].numel() if "pixel_values" in media else 1
        count = self.setting("num_query_tokens", default=1) * frames
        for owner in (self.model, self.model.base_model):
            # A guess that is wrong may fail in any way, and then the next is tried.
            with suppress(Exception), torch.no_grad():
                encode = getattr(owner, f"get_{kind}_features")
                output = encode(**{k: v for k, v in media.items() if k in arguments_of(encode)})
                vectors = float_outputs(getattr(output, "pooler_output", output))
                count = sum(each.numel() // each.shape[-1] for each in vectors)
                break
        return torch.full((1, count), token)

    def decoder(self) -> Inputs:
        extra: Inputs = {"use_cache": False} if "use_cache" in self.accepted else {}
        heads = {"Classification", "QuestionAnswering"}
        feeds_itself = any(type(self.model).__name__.endswith(name) for name in heads)
        has_decoder = self.config.is_encoder_decoder or not self.setting(
            "use_decoder_only_language_model", default=True
        )
        if "decoder_input_ids" in self.accepted and has_decoder and not feeds_itself:
            extra["decoder_input_ids"] = self.ids(decoder=True)
        return extra

    def extras(self, inputs: Inputs) -> Inputs:
        """Arguments that a signature calls optional, and some models cannot do without."""
        made: Inputs = {"task_inputs": self.noise(1, self.setting("task_seq_len", default=1))}
        if (ids := inputs.get("input_ids")) is not None:
            made["attention_mask"] = torch.ones_like(ids)
            made["bbox"] = torch.tensor([1, 1, 2, 2]).repeat(*ids.shape, 1)
            # Kosmos-2 marks where the image goes with a mask, not with a token.
            if "image_embeds_position_mask" in self.accepted:
                slots = self.setting("latent_query_num", default=1)
                made["input_ids"] = ids = torch.cat([ids[:, :1].repeat(1, slots), ids], 1)
                made["attention_mask"] = torch.ones_like(ids)
                made["image_embeds_position_mask"] = (torch.arange(ids.shape[1]) < slots)[
                    None
                ].long()
            made["qformer_input_ids"] = self.ids()
            made["visual_feats"] = self.noise(1, 8, self.setting("visual_feat_dim", default=8))
            made["visual_pos"] = self.noise(1, 8, self.setting("visual_pos_dim", default=4))
        if (series := inputs.get("past_values")) is not None:
            made |= {
                "past_values_padding": torch.zeros_like(series).long(),
                "freq": torch.zeros(1, 1).long(),
            }
        if (pixels := inputs.get("pixel_values")) is not None:
            made["prompt_pixel_values"] = made["prompt_masks"] = pixels
        if "grid_thw" in inputs or "image_grid_thw" in inputs:
            made["merge_sizes"] = made["image_merge_sizes"] = torch.ones(1).long()
        return {name: value for name, value in made.items() if name in self.accepted}
