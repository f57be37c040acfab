"""Small decoders with states beside their KV cache, and what a token at a time makes of them."""

import decoders
import numpy as np
from decoders import TEXT, VOCABULARY, WEIGHTS
from harness import model, normal, onnxruntime_session

WIDTH = 16


def matrices(**shapes):
    return {
        name: normal(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items(), 5)
    }


def hybrid(states, layer, **weights):
    """`layer` makes `mixed` of `x`, and a `present_` for each `past_` state. Attention follows."""
    presents = ", ".join(f"present_{name}" for name in states)
    pasts = ", ".join(f"float[b, {shape}] past_{name}" for name, shape in states.items())
    return model(
        f"""({TEXT}, {pasts}, float[b, 1, p, 16] past_k, float[b, 1, p, 16] past_v)
            => (logits, {presents}, present_k, present_v) {{
        x = Gather(table, input_ids)
        {layer}
        h = Add(x, mixed)
        heads = Unsqueeze(h, c1)
        k = MatMul(heads, wk)
        v = MatMul(heads, wv)
        y, present_k, present_v = Attention <is_causal = 1> (heads, k, v, , past_k, past_v)
        attended = Squeeze(y, c1)
        sum = Add(h, attended)
        logits = MatMul(sum, head) }}""",
        opset=23,
        **WEIGHTS | weights,
    )


def with_operators():
    """A convolution and the gated delta rule, as GenAI's builder writes Qwen3.5."""
    return hybrid(
        {"conv": "48, 3", "recurrent": "2, 16, 8"},
        """projected = MatMul(x, w_in)
        channels = Transpose <perm = [0, 2, 1]> (projected)
        convolved, present_conv = com.microsoft.CausalConvWithState <activation = "silu">
            (channels, filters, , past_conv)
        by_token = Transpose <perm = [0, 2, 1]> (convolved)
        queries, raw_keys, values = Split <axis = 2, num_outputs = 3> (by_token)
        keys = LpNormalization(raw_keys)
        gates = MatMul(x, w_gates)
        beta = Sigmoid(gates)
        decay = Mul(beta, rates)
        mixed, present_recurrent = com.microsoft.LinearAttention
            <q_num_heads = 1, kv_num_heads = 2>
            (queries, keys, values, past_recurrent, decay, beta)""",
        **matrices(w_in=(WIDTH, 48), w_gates=(WIDTH, 2)),
        filters=normal(48, 1, 4),
        rates=np.float32([-0.01, -0.5]),
    )


def with_a_transposed_state():
    """GatedDeltaNet keeps its state as [V, K]."""
    return hybrid(
        {"recurrent": "2, 8, 8"},
        """split = Reshape(x, two_heads)
        others = MatMul(split, w_keys)
        gates = MatMul(x, w_gates)
        decay = Mul(gates, gates)
        slow = Mul(decay, rate)
        outputs, present_recurrent = com.microsoft.GatedDeltaNet
            <qk_l2_norm = 1, beta_activation = "sigmoid">
            (split, others, split, , slow, gates, past_recurrent)
        mixed = Reshape(outputs, one_row)""",
        **matrices(w_keys=(8, 8), w_gates=(WIDTH, 2)),
        rate=np.float32(-0.02),
        two_heads=np.int64([0, 0, 2, 8]),
        one_row=np.int64([0, 0, WIDTH]),
    )


def with_a_plain_convolution(kept=3):
    """As transformers.js has LFM2. The state may keep an entry more than the filter needs."""
    return hybrid(
        {"conv": f"{WIDTH}, {kept}"},
        """channels = Transpose <perm = [0, 2, 1]> (x)
        history = Concat <axis = 2> (past_conv, channels)
        present_conv = Slice(history, latest, end, c2)
        all = Conv <group = 16> (history, filters)
        convolved = Slice(all, first_new, end, c2)
        mixed = Transpose <perm = [0, 2, 1]> (convolved)""",
        filters=normal(WIDTH, 1, 3),
        latest=np.int64([-kept]),
        first_new=np.int64([kept - 2]),
        end=np.int64([2**62]),
        c2=np.int64([2]),
    )


def state_space():
    """A selective scan for one token, with no KV cache at all."""
    return model(
        f"""(int64[b, 1] input_ids, float[b, {WIDTH}, 4] past_ssm) => (logits, present_ssm) {{
        x = Gather(table, input_ids)
        column = Transpose <perm = [0, 2, 1]> (x)
        kept = Sigmoid(column)
        written = MatMul(x, w_in)
        asked = MatMul(x, w_out)
        old = Mul(past_ssm, kept)
        new = Mul(column, written)
        present_ssm = Add(old, new)
        rows = Transpose <perm = [0, 2, 1]> (present_ssm)
        y = MatMul(asked, rows)
        logits = MatMul(y, head) }}""",
        **WEIGHTS,
        **matrices(w_in=(WIDTH, 4), w_out=(WIDTH, 4)),
    )


def with_windows_that_feed_each_other():
    """Each looks like a convolution's window, but its new entry follows from the other."""
    return hybrid(
        {"a": f"2, {WIDTH}", "b": f"2, {WIDTH}"},
        """old_a, last_a = Split <axis = 1, num_outputs = 2> (past_a)
        old_b, last_b = Split <axis = 1, num_outputs = 2> (past_b)
        sum_a = Add(x, old_b)
        new_a = Tanh(sum_a)
        sum_b = Sub(x, old_a)
        new_b = Tanh(sum_b)
        present_a = Concat <axis = 1> (last_a, new_a)
        present_b = Concat <axis = 1> (last_b, new_b)
        mixed = Mul(new_a, new_b)""",
    )


FORMS = {
    "operators": with_operators,
    "transposed": with_a_transposed_state,
    "convolution": lambda: with_a_plain_convolution(2),
    "longer window": with_a_plain_convolution,
    "state space": state_space,
    "crossed windows": with_windows_that_feed_each_other,
}


def token_by_token(proto):
    """The function from a text to its next logits, by ONNX Runtime. It remembers each prefix."""
    run = onnxruntime_session(proto)
    names = [x.name.replace("present", "past") for x in proto.graph.output]
    known = {(): {x.name: decoders.first_value(x, []) for x in proto.graph.input}}

    def logits_for(text):
        for length in range(1, len(text) + 1):
            if (prefix := tuple(text[:length])) not in known:
                new = {
                    "input_ids": np.int64([prefix[-1:]]),
                    "attention_mask": np.int64([[1] * length]),
                }
                feed = known[prefix[:-1]] | new
                outputs = run([feed[x.name] for x in proto.graph.input])
                known[prefix] = dict(zip(names, outputs, strict=True))
        return known[tuple(text)]["logits"][0, -1]

    return logits_for


def prompts_of(*lengths):
    return [np.random.default_rng(n).integers(VOCABULARY, size=n).tolist() for n in lengths]
