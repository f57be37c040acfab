"""Kernels that overlap must never read what has yet to be written."""

import graphkiln
import numpy as np
import pytest
from harness import model, normal

torch = pytest.importorskip("torch")


def encoder(layers, width):
    """BERT from its embeddings on, so that NaN can be fed to it."""
    shapes = {"qkv": (width, 3 * width), "out": (width, width)}
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    first = {name: (normal(*s) / s[0] ** 0.5).astype(np.float16) for name, s in shapes.items()}
    nodes, weights = [], {"scale": np.ones(width, np.float16)}
    for i in range(layers):
        for name, w in first.items():
            weights[f"{name}{i}"], weights[f"{name}_bias{i}"] = np.roll(w, i, 0), w[i]
        nodes.append(f"""
            a{i} = com.microsoft.Attention <num_heads = {width // 64}>
                (x{i}, qkv{i}, qkv_bias{i}, mask)
            b{i} = MatMul(a{i}, out{i}) c{i} = Add(b{i}, out_bias{i}) d{i} = Add(c{i}, x{i})
            e{i} = LayerNormalization(d{i}, scale)
            f{i} = MatMul(e{i}, up{i}) g{i} = Add(f{i}, up_bias{i}) h{i} = Gelu(g{i})
            j{i} = MatMul(h{i}, down{i}) k{i} = Add(j{i}, down_bias{i}) l{i} = Add(k{i}, e{i})
            x{i + 1} = LayerNormalization(l{i}, scale)""")
    inputs = f"float16[batch, length, {width}] x0, int32[batch, length] mask"
    return model(f"({inputs}) => (x{layers}) {{ {''.join(nodes)} }}", **weights)


@pytest.mark.targets("gpu")
def test_replays_over_a_poisoned_arena_give_the_same_bits(target):
    program = graphkiln.compile(encoder(12, 768), target=target)
    for batch, length, replays in [(16, 384, 30), (3, 100, 100), (1, 128, 1000)]:
        good = torch.randn(batch, length, 768, device="cuda").half()
        mask = (torch.arange(length, device="cuda") < length - 3).int().repeat(batch, 1)
        inputs = {"x0": good.clone(), "mask": mask}
        outputs = program.run(inputs)
        want, differences = outputs["x12"].clone(), 0
        assert want.isfinite().all()
        for _ in range(replays):
            # This run leaves NaN wherever the next one has a value.
            inputs["x0"].fill_(torch.nan)
            differences += (~program.run(inputs, outputs=outputs)["x12"].isnan()).sum()
            inputs["x0"].copy_(good)
            differences += (program.run(inputs, outputs=outputs)["x12"] != want).sum()
        assert differences == 0
