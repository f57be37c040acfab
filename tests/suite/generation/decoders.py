"""Small decoders in the forms that exporters write, and what generating with them must give."""

import json

import numpy as np
import onnx
from harness import model, normal, onnxruntime_session

VOCABULARY = 24
TEXT = "int64[b, s] input_ids, int64[b, t] attention_mask"
PAST = "float[b, 1, p, 16] past_k, float[b, 1, p, 16] past_v"
WEIGHTS = {
    "table": normal(VOCABULARY, 16),
    "places": normal(80, 16),
    "wk": normal(16, 16, seed=1) / 4,
    "wv": normal(16, 16, seed=2) / 4,
    "head": normal(16, VOCABULARY, seed=3),
    "c0": np.int64([0]),
    "c1": np.int64([1]),
    "last": np.int64([-1]),
    "zero": np.int64(0),
    "one": np.int64(1),
}
# What the masks below may use: the new and all lengths, and the places of the new tokens.
LENGTHS = """
    fresh = Shape <start = 1, end = 2> (input_ids)
    past = Shape <start = 2, end = 3> (past_k)
    total = Add(past, fresh)
    first = Squeeze(past)
    end = Squeeze(total)
    slots = Range(first, end, one)
"""
# Each makes `seen`, which says whether a query sees a key.
MASKS = {
    "sliced triangle": "seen = Slice(triangle, corner, far)",
    "joined": """
        old_shape = Concat <axis = 0> (fresh, past)
        old = Expand(yes, old_shape)
        own_shape = Concat <axis = 0> (fresh, fresh)
        own = Slice(triangle, origin, own_shape)
        seen = Concat <axis = 1> (old, own)""",
    "scattered": """
        shape = Concat <axis = 0> (total, fresh)
        nothing = Expand(none, shape)
        part = Slice(triangle, corner, far)
        numbers = Cast <to = 1> (part)
        updates = Transpose(numbers)
        keys = Range(zero, end, one)
        rows = Unsqueeze(keys, c1)
        filled = ScatterND(nothing, rows, updates)
        turned = Transpose(filled)
        seen = Cast <to = 9> (turned)""",
    "counted from the end": """
        count = ReduceSum <keepdims = 0> (attention_mask, c1)
        most = ReduceMax(count)
        sums = CumSum <reverse = 1> (attention_mask, one)
        keys = Sub(most, sums)
        flat = Reshape(keys, last)
        row = Slice(flat, c0, total)
        queries = Unsqueeze(slots, c1)
        seen = LessOrEqual(row, queries)""",
}


def masked_decoder(mask):
    """Its positions follow from the length of its past."""
    return model(
        f"""({TEXT}, {PAST}) => (logits, present_k, present_v) {{ {LENGTHS}
        corner = Concat <axis = 0> (past, c0)
        far = Concat <axis = 0> (total, total)
        {MASKS[mask]}
        words = Gather(table, input_ids)
        where = Gather(places, slots)
        sum = Add(words, where)
        x = Unsqueeze(sum, c1)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        present_k = Concat <axis = 2> (past_k, k)
        present_v = Concat <axis = 2> (past_v, v)
        kt = Transpose <perm = [0, 1, 3, 2]> (present_k)
        scores = MatMul(x, kt)
        hidden = Where(seen, scores, lowest)
        shares = Softmax(hidden)
        mixed = MatMul(shares, present_v)
        y = Squeeze(mixed, c1)
        logits = MatMul(y, head) }}""",
        **WEIGHTS,
        triangle=np.tri(80, dtype=bool),
        origin=np.int64([0, 0]),
        yes=True,
        none=np.float32(0),
        lowest=np.float32(-1e30),
    )


def grouped_decoder(heads=2, groups=1, size=16, window=9):
    """As ONNX Runtime's model builder writes them."""
    angles = np.arange(160)[:, None] * 0.5 ** np.arange(size // 2)
    past = PAST.replace("1, p, 16", f"{groups}, p, {size}")
    return model(
        f"""({TEXT}, {past}) => (logits, present_k, present_v) {{
        count = ReduceSum <keepdims = 0> (attention_mask, c1)
        less = Sub(count, one)
        lengths = Cast <to = 6> (less)
        sizes = Shape(attention_mask)
        size = Gather(sizes, one)
        total = Cast <to = 6> (size)
        x = Gather(table, input_ids)
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = {heads}, kv_num_heads = {groups}, do_rotary = 1,
             local_window_size = {window}>
            (q, k, v, past_k, past_v, lengths, total, cos, sin)
        logits = MatMul(y, wide_head) }}""",
        table=WEIGHTS["table"],
        one=WEIGHTS["one"],
        c1=WEIGHTS["c1"],
        wq=normal(16, heads * size) / 4,
        wk=normal(16, groups * size, seed=1) / 4,
        wv=normal(16, groups * size, seed=2) / 4,
        wide_head=normal(heads * size, VOCABULARY),
        cos=np.float32(np.cos(angles)),
        sin=np.float32(np.sin(angles)),
    )


def stacked_decoder(heads=2):
    """With keys and values in one tensor, as ONNX Runtime's optimiser leaves GPT-2."""
    return model(
        f"""(int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask,
             float[2, b, {heads}, p, {16 // heads}] past) => (logits, present) {{
        words = Gather(table, input_ids)
        where = Gather(places, position_ids)
        x = Add(words, where)
        y, present = com.microsoft.Attention <num_heads = {heads}, unidirectional = 1>
            (x, w, bias, attention_mask, past)
        logits = MatMul(y, head) }}""",
        **WEIGHTS,
        w=normal(16, 48) / 4,
        bias=normal(48),
    )


def chain_decoder(logits):
    """The logits of the next token are a row of this table, by the last one."""
    return model(
        """(int64[b, s] input_ids, float[b, p, v] past) => (logits, present) {
        logits = Gather(table, input_ids)
        present = Concat <axis = 1> (past, logits) }""".replace("p, v", f"p, {len(logits)}"),
        table=np.float32(logits),
    )


def write_chain(folder, logits, encoder=None, places=None):
    """A chain_decoder after an encoder of "text" or "sound" if any, plus any row of `places`."""
    folder.mkdir(exist_ok=True)
    decoder = chain_decoder(logits)
    for name in ("attention_mask", "position_ids"):
        declared = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["b", None])
        decoder.graph.input.append(declared)
    if places is not None:
        first, last = decoder.graph.node
        first.output[0] = last.input[1] = "words"
        decoder.graph.initializer.append(onnx.numpy_helper.from_array(places, "places"))
        decoder.graph.node.append(
            onnx.helper.make_node("Gather", ["places", "position_ids"], ["p"])
        )
        decoder.graph.node.append(onnx.helper.make_node("Add", ["words", "p"], ["logits"]))
    onnx.save(decoder, folder / ("decoder_with_past_model.onnx" if encoder else "model.onnx"))
    encoders = {
        "text": f"({TEXT}) => (states) {{ states = Gather(table, input_ids) }}",
        "sound": "(float[b, m, n] input_features) => (states) { states = Tanh(input_features) }",
    }
    if encoder:
        proto = model(encoders[encoder], table=np.float32(logits))
        onnx.save(proto, folder / "encoder_model.onnx")
    return folder


def write_encoder_decoder(folder):
    """As Optimum merges them. Returns the function from a prompt and a text to the next logits."""
    folder.mkdir()
    encoder = model(
        f"""({TEXT}) => (float[b, s, 16] last_hidden_state) {{
        words = Gather(table, input_ids)
        last_hidden_state = Tanh(words) }}""",
        **WEIGHTS,
    )
    decoder = model(
        """(int64[b, e] encoder_attention_mask, int64[b, s] input_ids,
            float[b, e, 16] encoder_hidden_states, float[b, p, 16] past_own,
            float[b, e, 16] past_cross, bool[1] use_cache_branch) => (logits, own, cross) {
        logits, own, cross = If(use_cache_branch) <
            then_branch = later () => (float[b, s, v] y, float[b, t, 16] joined, float[0] nothing) {
                x = Gather(table, input_ids)
                joined = Concat <axis = 1> (past_own, x)
                history = ReduceMax(joined, c1)
                numbers = Cast <to = 1> (encoder_attention_mask)
                mask = Unsqueeze(numbers, c1)
                context = MatMul(mask, past_cross)
                sum = Sum(x, history, context)
                y = MatMul(sum, head)
                nothing = Identity(empty) },
            else_branch = first () => (float[b, s, v] z, float[b, s, 16] words, float[b, e, 16] k) {
                words = Gather(table, input_ids)
                k = MatMul(encoder_hidden_states, wk)
                z = MatMul(words, head) }> }""",
        **WEIGHTS,
        empty=np.float32([]),
    )
    names = {"past_cross": "past_key_values.0.encoder.key", "cross": "present.0.encoder.key"}
    nodes = [*decoder.graph.node, *(n for a in decoder.graph.node[0].attribute for n in a.g.node)]
    for value in [*decoder.graph.input, *decoder.graph.output]:
        value.name = names.get(value.name, value.name)
    for values in [each for node in nodes for each in (node.input, node.output)]:
        values[:] = [names.get(name, name) for name in values]
    onnx.save(encoder, folder / "encoder_model.onnx")
    onnx.save(decoder, folder / "decoder_model_merged.onnx")
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": 3}))

    def logits_for(prompt, text):
        table = WEIGHTS["table"]
        context = (np.tanh(table[prompt]) @ WEIGHTS["wk"]).sum(0)
        return (table[text[-1]] + table[text].max(0) + context) @ WEIGHTS["head"]

    return logits_for


def first_value(declared, text):
    """Of an input, for a whole text with no past."""
    kind = declared.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    rows = {"input_ids": text, "attention_mask": [1] * len(text), "position_ids": range(len(text))}
    if declared.name in rows:
        return np.array([rows[declared.name]], dtype)
    return np.zeros(
        [axis.dim_value or int(axis.dim_param.startswith("b")) for axis in kind.shape.dim], dtype
    )


def without_cache(proto):
    """The function from a whole text to its next logits, by ONNX Runtime."""
    run = onnxruntime_session(proto)
    return lambda text: run([first_value(x, text) for x in proto.graph.input])[0][0, -1]
