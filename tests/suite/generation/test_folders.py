"""Folders as GenAI and transformers.js publish them."""

import json

import decoders
import numpy as np
import onnx
import pytest
from harness import model, normal
from onnx import TensorProto, helper, numpy_helper
from test_generate import RAGGED, check_steps, generate, tokens_of

SWITCH = 70


def write_split(folder, variant=""):
    """A grouped_decoder as transformers.js has it. Both its files have a value called `table`."""
    whole, decoder = decoders.grouped_decoder(), decoders.grouped_decoder()
    graph = decoder.graph
    lookup = next(node for node in graph.node if node.output == ["x"])
    lookup.CopyFrom(helper.make_node("Identity", ["inputs_embeds"], ["x"]))
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info("inputs_embeds", TensorProto.FLOAT, ["b", "s", 16])
    )
    graph.input.append(helper.make_tensor_value_info("num_logits_to_keep", TensorProto.INT64, []))
    graph.initializer.append(numpy_helper.from_array(np.int64([2**62]), "end"))
    graph.node[-1].input[0] = "kept"
    graph.node.extend(
        [
            helper.make_node("Neg", ["num_logits_to_keep"], ["back"]),
            helper.make_node("Reshape", ["back", "c1"], ["start"]),
            helper.make_node("Slice", ["y", "start", "end", "c1"], ["kept"]),
        ]
    )
    embeddings = model(
        """(int64[b, s] input_ids) => (inputs_embeds) {
        x = Gather(table, input_ids)
        inputs_embeds = Neg(x) }""",
        table=-np.float64(decoders.WEIGHTS["table"]),
    )
    (folder / "onnx").mkdir()
    onnx.save(decoder, folder / f"onnx/decoder_model_merged{variant}.onnx")
    onnx.save(embeddings, folder / f"onnx/embed_tokens{variant}.onnx")
    return decoders.without_cache(whole)


@pytest.mark.slow("emulated")
def test_a_separate_file_of_embeddings_and_num_logits_to_keep(engine, tmp_path):
    logits_for = write_split(tmp_path)
    check_steps(generate(engine, tmp_path, RAGGED, "-n", 4), RAGGED, logits_for)


def test_errors_list_the_files_that_were_found(ref, tmp_path):
    def refusal(path):
        return ref("generate", path, "--tokens", 1, status=2).stderr

    assert "It holds no file" in refusal(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert "It holds [model.safetensors]" in refusal(tmp_path)
    write_split(tmp_path, "_q4")
    assert "[onnx/decoder_model_merged_q4.onnx, onnx/embed_tokens_q4.onnx]" in refusal(tmp_path)
    decoder = tmp_path / "onnx/decoder_model_merged_q4.onnx"
    assert len(tokens_of(ref, decoder, [[1]], "-n", 2)[0]) == 2
    (tmp_path / "onnx/embed_tokens_q4.onnx").rename(tmp_path / "onnx/words.onnx")
    assert "its folder holds [decoder_model_merged_q4.onnx, words.onnx]" in refusal(decoder)


def longrope_decoder():
    """A grouped_decoder whose rotary tables are chosen as GenAI's builder does for Phi-3."""
    proto = decoders.grouped_decoder(window=-1)
    angles = np.float32(np.arange(160)[:, None] * np.abs(normal(8)))
    choice = model(
        """() => () {
        is_long = Greater(size, most)
        cosines, sines = If(is_long) <
            then_branch = long () => (float[160, 8] a, float[160, 8] b) {
                a = Identity(cos) b = Identity(sin) },
            else_branch = short () => (float[n, 8] c, float[n, 8] d) {
                c = Identity(short_cos) d = Identity(short_sin) }> }""",
        most=np.int64(SWITCH),
        short_cos=np.cos(angles[:SWITCH]),
        short_sin=np.sin(angles[:SWITCH]),
    ).graph
    proto.graph.node[-2].input[-2:] = ["cosines", "sines"]
    proto.graph.node.extend(choice.node)
    proto.graph.initializer.extend(choice.initializer)
    return proto


@pytest.mark.slow("emulated")
def test_longrope_turns_a_whole_sequence_by_the_tables_of_its_length(engine):
    """The rows begin with the same page. One stays short, one grows long, and one starts so."""
    path, stem = engine.save(longrope_decoder()), [*range(11)] * 8
    rope = {"original_max_position_embeddings": SWITCH, "rope_scaling": {"long_factor": [2]}}
    path.with_name("config.json").write_text(json.dumps(rope))
    prompts = [stem[:65], stem[: SWITCH - 2], stem]
    report = generate(engine, path, prompts, "-n", 6)
    assert report["endings"] == ["length"] * 3
    check_steps(report, prompts, decoders.without_cache(onnx.load(path)))


@pytest.mark.targets("cpu", "gpu")
def test_no_draft_crosses_longropes_switch(engine):
    path = engine.save(longrope_decoder())
    # The bias makes the text repeat itself, so that the drafts hold.
    flags = ["-n", 30, "--set", "sequence_bias=[[[4], 100]]"]
    prompts = [[9, *[4] * (SWITCH - 20)]]
    logits = generate(engine, path, prompts, *flags)["logits"][:, 0]
    logits_for = decoders.without_cache(onnx.load(path))
    want = [logits_for(prompts[0] + [4] * step) for step in range(30)]
    np.testing.assert_allclose(logits, want, atol=1e-3)
