"""ONNX's own Attention and FlexAttention, beyond what their node tests show."""

import numpy as np
import pytest
from attention_oracle import attention
from harness import FLOATS, model, normal
from onnx import helper

OPERANDS = "float[b, 2, s, 8] q, float[b, 1, t, 8] k, float[b, 1, t, 8] v"


@pytest.mark.parametrize("queries", [1, 3])
def test_causal_queries_are_the_last_tokens_of_a_static_cache(engine, queries):
    proto = model(
        f"""({OPERANDS}, int64[b] used) => (y) {{
            y = Attention <is_causal = 1> (q, k, v, "", "", "", used) }}""",
        opset=24,
    )
    q, k, v = normal(3, 2, queries, 8), normal(3, 1, 80, 8), normal(3, 1, 80, 8, seed=1)
    used = np.array([80, 5, 2])
    last = used[:, None, None, None] - queries + np.arange(queries)[:, None]
    want = attention(q, k, v, np.where(np.arange(80) <= last, 0, -np.inf))
    engine.check(proto, [([q, k, v, used], [np.float32(want)])])


@pytest.mark.parametrize("mode", range(3))
def test_the_cap_comes_before_the_mask(engine, mode):
    proto = model(
        f"""({OPERANDS}, float[s, t] mask) => (y, scores) {{
            y, "", "", scores = Attention <softcap = 2.0, qk_matmul_output_mode = {mode}>
                (q, k, v, mask) }}""",
        opset=23,
    )
    q, k, v = 3 * normal(2, 2, 5, 8), normal(2, 1, 7, 8), normal(2, 1, 7, 8, seed=1)
    mask = 4 * normal(5, 7)
    scaled = q @ k.swapaxes(2, 3) / np.sqrt(8)
    capped = 2 * np.tanh(scaled / 2)
    wanted = [attention(q, k, v, mask, softcap=2), [scaled, capped, capped + mask][mode]]
    engine.check(proto, [([q, k, v, mask], [np.float32(x) for x in wanted])])


def test_a_nan_is_not_taken_for_a_hidden_row(engine):
    proto = model(f"({OPERANDS}) => (y) {{ y = Attention(q, k, v) }}", opset=23)
    q, k, v = normal(1, 2, 3, 8), normal(1, 1, 4, 8), normal(1, 1, 4, 8, seed=1)
    q[0, 1, 2, 0] = np.nan
    engine.check(proto, [([q, k, v], [np.float32(attention(q, k, v))])])


@pytest.mark.parametrize(("left", "right"), [(70, 0), (3, 66), (-1, 0), (0, -1)])
def test_windows(engine, left, right):
    proto = model(
        f"""({OPERANDS}) => (y) {{
            y = Attention <left_window_size = {left}, right_window_size = {right}> (q, k, v) }}""",
        opset=25,
    )
    q, k, v = normal(1, 2, 150, 8), normal(1, 1, 140, 8), normal(1, 1, 140, 8, seed=1)
    behind = np.arange(150)[:, None] - np.arange(140)
    is_seen = ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    want = attention(q, k, v, np.where(is_seen, 0, -np.inf))
    engine.check(proto, [([q, k, v], [np.float32(want)])])


def flex_attention(element, body, **weights):
    proto = model(
        f"""({OPERANDS.replace("float", element)}) => (y) {{ y = ai.onnx.preview.FlexAttention
            <score_mod = mod (float[b, 2, s, t] x) => (float[b, 2, s, t] z) {{ {body} }}> (q, k, v)
        }}""",
        opset=26,
        **weights,
    )
    proto.opset_import.append(helper.make_opsetid("ai.onnx.preview", 1))
    return proto


@pytest.mark.parametrize(("element", "tolerance"), [("float", 1e-5), ("float16", 2e-3)])
def test_flex_attention_with_a_cap_and_a_mask_is_one_kernel(engine, element, tolerance):
    proto = flex_attention(
        element,
        """d = Div (x, cap) h = Tanh (d) capped = Mul (h, cap)
        shape = Shape <start = 2> (x) ones = Expand (yes, shape) seen = Trilu <upper = 0> (ones)
        z = Where (seen, capped, hidden)""",
        cap=np.float32(2),
        yes=np.True_,
        hidden=np.float32(-np.inf),
    )
    dtype = FLOATS[element]
    q, k, v = (normal(2, heads, 9, 8, dtype=dtype, seed=i) for i, heads in enumerate([2, 1, 1]))
    want = attention(q, k, v, np.where(np.tri(9), 0, -np.inf), softcap=2).astype(dtype)
    engine.check(proto, [([q, k, v], [want])], rtol=tolerance, atol=tolerance)
    optimised = engine("read", "-O", engine.save(proto)).stdout
    assert "softcap=2" in optimised
    assert "matmul" not in optimised


def test_a_score_function_cannot_wait_for_the_host(ref):
    proto = flex_attention("float", "s = SequenceConstruct (x) z = SequenceAt (s, at)", at=0)
    inputs = [normal(1, 2, 3, 8), normal(1, 1, 3, 8), normal(1, 1, 3, 8)]
    assert "cannot hold control flow" in ref.refusal(proto, inputs)
