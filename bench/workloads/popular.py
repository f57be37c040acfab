"""Builds the popular architectures, at full size, from the libraries that define them."""

import torch
from torch import nn

from bench.workloads.builders import masked_tokens
from bench.workloads.kinds import Built, Workload
from bench.workloads.modules import FirstOutput, NamedOutputs
from bench.workloads.networks import esrgan


def from_transformers(class_name: str, **settings: object) -> nn.Module:
    """With its default configuration, but for `settings`."""
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**settings))


def timm_classifier(name: str, batch: int, side: int = 224) -> Workload:
    def build() -> Built:
        import timm

        return timm.create_model(name, exportable=True), (torch.randn(batch, 3, side, side),)

    return Workload(build)


def image_model(class_name: str, batch: int, side: int, **settings: object) -> Workload:
    def build() -> Built:
        model = FirstOutput(from_transformers(class_name, **settings), "pixel_values")
        return model, (torch.randn(batch, 3, side, side),)

    return Workload(build)


def text_model(class_name: str, batch: int, length: int, **settings: object) -> Workload:
    def build() -> Built:
        model = from_transformers(class_name, **settings)
        tokens = masked_tokens(model.config.vocab_size, batch, length)
        return FirstOutput(model, "input_ids", "attention_mask"), tokens

    return Workload(build)


def deberta_v3(batch: int, length: int) -> Workload:
    return text_model(
        "DebertaV2Model",
        batch,
        length,
        hidden_size=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )


def qwen3_embedder(batch: int, length: int) -> Workload:
    return text_model(
        "Qwen3Model",
        batch,
        length,
        hidden_size=1024,
        num_hidden_layers=14,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        intermediate_size=3072,
        use_cache=False,
    )


def rt_detr(batch: int, side: int) -> Workload:
    """With random weights, rounding reorders the queries that its TopK picks.

    So the first output, which is the one that is checked, is the scores that the TopK reads.
    """

    def build() -> Built:
        model = from_transformers("RTDetrForObjectDetection")
        image = torch.randn(batch, 3, side, side)
        return NamedOutputs(model, "enc_outputs_class", "logits"), (image,)

    return Workload(build)


def diffusion_unet(batch: int) -> Workload:
    """Stable Diffusion 1.5's, for one step at 512 x 512."""

    def build() -> Built:
        from diffusers import UNet2DConditionModel

        unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        model = FirstOutput(unet, "sample", "timestep", "encoder_hidden_states", return_dict=False)
        latents, prompt = torch.randn(batch, 4, 64, 64), torch.randn(batch, 77, 768)
        return model, (latents, torch.full((batch,), 500.0), prompt)

    return Workload(build)


def diffusion_decoder(batch: int) -> Workload:
    """The decoder of Stable Diffusion's VAE, to 512 x 512."""

    def build() -> Built:
        from diffusers import AutoencoderKL

        autoencoder = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
        return autoencoder.decoder, (torch.randn(batch, 4, 64, 64),)

    return Workload(build)


def super_resolution(batch: int, side: int) -> Workload:
    return Workload(lambda: (esrgan(blocks=18), (torch.randn(batch, 3, side, side),)))


def r2plus1d(batch: int) -> Workload:
    def build() -> Built:
        from torchvision.models.video import r2plus1d_18

        return r2plus1d_18(), (torch.randn(batch, 3, 16, 112, 112),)

    return Workload(build)


def wav2vec2(batch: int, samples: int) -> Workload:
    def build() -> Built:
        model = from_transformers("Wav2Vec2ForCTC")
        # Weight normalisation is for training, and would be computed again in each eager run.
        positions = model.wav2vec2.encoder.pos_conv_embed.conv
        nn.utils.parametrize.remove_parametrizations(positions, "weight")
        return FirstOutput(model, "input_values"), (torch.randn(batch, samples),)

    return Workload(build)


def hifigan(batch: int, frames: int) -> Workload:
    def build() -> Built:
        model = from_transformers("SpeechT5HifiGan", initializer_range=0.03)
        return model, (torch.randn(batch, frames, 80),)

    return Workload(build)
