"""Any architecture of timm or transformers as a workload, and the order in which a seed draws them.

The names are like timm:resnet18 and transformers:albert.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from bench.arguments import UsageError, chosen
from bench.results import Row
from bench.workers import in_own_process
from bench.workloads.builders import masked_tokens
from bench.workloads.groups import expanded
from bench.workloads.kinds import Built, Inputs, Workload
from bench.workloads.modules import FirstOutput
from bench.workloads.table import WORKLOADS

LIBRARIES = ("timm", "transformers")
# The families of the table's workloads, in either library's spelling. A draw is of other ones.
KNOWN_FAMILIES = {
    *("bert", "convnext", "deberta-v2", "densenet", "dinov2", "efficientnet", "gpt2"),
    *("inception_v3", "llama", "mobilenet_v2", "mobilenetv3", "modernbert", "qwen3", "regnet"),
    *("resnet", "rt_detr", "sam_vision_model", "segformer", "swin", "swin_transformer", "t5"),
    *("vision_transformer", "vision_transformer_sam", "vit", "wav2vec2", "whisper"),
}
# Their plans were studied while the compiler was tuned, so they would be no fair test either.
KNOWN_FAMILIES |= {
    *("bloom", "cait", "convbert", "crossvit", "cvt", "davit", "dla", "efficientvit_mit"),
    *("focalnet", "ghostnet", "hy_v4", "levit", "maxxvit", "metaformer", "mlp_mixer"),
    *("mobilebert", "mobilevit", "poolformer", "rdnet", "res2net", "resnest", "wavlm", "xcit"),
}
LEAST_WEIGHTS, MOST_WEIGHTS = 2 * 10**6, 10**9
PIXELS_IN_A_BATCH = 32 * 224**2
TEXT_BATCH, TEXT_LENGTH = 16, 512
NORM_BIAS = 0.25  # Enough that a deep stack of batch norms does not magnify rounding errors.
AUDIO_BATCH, AUDIO_SAMPLES = 8, 160000


class Unsuitable(Exception):
    """The architecture cannot be made a workload."""


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    """By a hash, so that a library's new names do not reorder its old ones."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


def timm_families() -> dict[str, list[str]]:
    import timm

    return {family: timm.list_models(module=family) for family in timm.list_modules()}


def transformers_families() -> dict[str, list[str]]:
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    return {family: [family] for family in MODEL_MAPPING_NAMES}


def candidates(library: str, seed: int) -> Iterator[tuple[str, str]]:
    """Each family of the library, with the workload's name for one of its members."""
    families = timm_families() if library == "timm" else transformers_families()
    for family in shuffled(families.keys() - KNOWN_FAMILIES, seed):
        for member in shuffled(families[family], seed)[:1]:
            yield family, f"{library}:{member}"


def draw(seed: int, count: int, objection_to: Callable[[str], str | None], jobs: int) -> Row:
    """Candidates are tried several at a time, but are taken in the seed's order."""
    drawn: dict[str, str] = {}  # By family.
    skipped: dict[str, str] = {}
    for number, library in enumerate(LIBRARIES, 1):
        wanted = math.ceil(count * number / len(LIBRARIES))
        queue = [pair for pair in candidates(library, seed) if pair[0] not in drawn]
        while len(drawn) < wanted:
            if not queue:
                raise UsageError(f"{library} has too few families for {count} models")
            at_once = min(jobs, wanted - len(drawn))
            tried, queue = queue[:at_once], queue[at_once:]
            trials = [in_own_process(objection_to, name) for _, name in tried]
            for (family, name), job in zip(tried, trials, strict=True):
                objection = "it crashed or took too long" if job.exception() else job.result()
                if objection:
                    skipped[name] = objection
                else:
                    drawn[family] = name
                print(name, f"is skipped: {objection}" if objection else "is drawn", flush=True)
    versions = {library: version(library) for library in LIBRARIES}
    return {"seed": seed, **versions, "drawn": list(drawn.values()), "skipped": skipped}


def weight_count(model: nn.Module) -> int:
    return sum(x.numel() for x in model.parameters())


def require_fit_size(count: int, most_weights: int) -> None:
    if not LEAST_WEIGHTS <= count <= most_weights:
        raise Unsuitable(f"it has {count:,} weights")


def images(channels: int, height: int, width: int) -> Inputs:
    batch = max(round(PIXELS_IN_A_BATCH / (height * width)), 2)
    return (torch.randn(batch, channels, height, width),)


def from_timm(name: str, most_weights: int) -> Built:
    import timm

    with torch.device("meta"):
        require_fit_size(weight_count(timm.create_model(name)), most_weights)
    model = timm.create_model(name)
    return model, images(*model.pretrained_cfg["input_size"])


def fitting_configuration(family: str, most_weights: int) -> Any:
    """The default one, with its layers halved until it is small enough."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(family)
    if config.sub_configs:
        raise Unsuitable("it is made of several models")
    while True:
        with torch.device("meta"):
            count = weight_count(AutoModel.from_config(config))
        layers = getattr(config, "num_hidden_layers", 1)
        if count <= most_weights or layers == 1:
            break
        config = AutoConfig.for_model(family, num_hidden_layers=layers // 2)
        if config.num_hidden_layers == layers:
            break
    require_fit_size(count, most_weights)
    config.use_cache = False
    return config


def from_transformers(family: str, most_weights: int) -> Built:
    from transformers import AutoModel

    config = fitting_configuration(family, most_weights)
    model = AutoModel.from_config(config, dtype=torch.float32)
    match model.main_input_name:
        case "pixel_values":
            side = getattr(config, "image_size", 224)
            sides = (side, side) if isinstance(side, int) else side
            pixels = images(getattr(config, "num_channels", 3), *sides)
            return FirstOutput(model, "pixel_values"), pixels
        case "input_values":
            return FirstOutput(model, "input_values"), (torch.randn(AUDIO_BATCH, AUDIO_SAMPLES),)
        case "input_ids" if hasattr(config, "vocab_size"):
            # Some models keep their first positions for padding.
            positions = getattr(config, "max_position_embeddings", -1)
            length = positions // 2 if 0 < positions <= TEXT_LENGTH else TEXT_LENGTH
            tokens, mask = masked_tokens(config.vocab_size, TEXT_BATCH, length)
            if config.is_encoder_decoder:
                names = "input_ids", "attention_mask", "decoder_input_ids"
                return FirstOutput(model, *names), (tokens, mask, tokens.flip(1))
            return FirstOutput(model, "input_ids", "attention_mask"), (tokens, mask)
    raise Unsuitable("its input is no text, image or waveform")


def is_drawable(name: str) -> bool:
    library, _, member = name.partition(":")
    if library not in LIBRARIES:
        return False
    families = timm_families() if library == "timm" else transformers_families()
    return any(member in members for members in families.values())


def chosen_workloads(words: Iterable[str]) -> list[str]:
    """From the names of groups, of rows of the table, and of the libraries' architectures."""
    names = expanded(words)
    return chosen(names, [*WORKLOADS, *filter(is_drawable, names)])


def workload_named(name: str, most_weights: int = MOST_WEIGHTS) -> Workload:
    if name in WORKLOADS:
        return WORKLOADS[name]
    library, _, member = name.partition(":")
    build = partial(from_timm if library == "timm" else from_transformers, member, most_weights)
    return Workload(build, norm_bias=NORM_BIAS)
