"""States that each token replaces are carried beside the KV cache."""

import hybrids
import numpy as np
import pytest
from harness import model, normal
from hybrids import prompts_of, token_by_token
from test_generate import best_beam, check_steps, generate, tokens_of


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(form, marks=[] if form == "operators" else pytest.mark.slow("emulated"))
        for form in hybrids.FORMS
    ],
)
def test_a_ragged_batch(engine, form):
    proto, prompts = hybrids.FORMS[form](), prompts_of(7, 1, 2, 35, 3)
    check_steps(generate(engine, proto, prompts, "-n", 5), prompts, token_by_token(proto))


@pytest.mark.targets("ref", "cpu")
@pytest.mark.parametrize("form", hybrids.FORMS)
def test_only_an_unknown_recurrence_reads_its_prompt_token_by_token(engine, form):
    said = engine("generate", engine.save(hybrids.FORMS[form]()), "--tokens", 1, "-n", 1).stderr
    assert ("a token at a time" in said) == (form in ("state space", "crossed windows"))


@pytest.mark.targets("cpu", "gpu")
@pytest.mark.parametrize(
    ("flags", "error"), [([], 1e-4), (["--fp16"], 0.02), (["--batch-invariant"], 1e-4)]
)
def test_a_long_prompt_goes_in_chunks_beside_rows_that_decode(engine, flags, error):
    """The last piece of the longest is shorter than the convolution's window."""
    proto, prompts = hybrids.with_operators(), prompts_of(2, 2047, 300)
    report = generate(engine, proto, prompts, "-n", 8, *flags)
    check_steps(report, prompts, token_by_token(proto), error)


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("form", ["operators", "state space"])
def test_each_beam_goes_on_from_its_parents_state(engine, form):
    proto, prompts = hybrids.FORMS[form](), prompts_of(9, 1)
    want = [best_beam(token_by_token(proto), prompt, 3, 6) for prompt in prompts]
    assert tokens_of(engine, proto, prompts, "-n", 6, "--set", "num_beams=3") == want


@pytest.mark.targets("cpu", "gpu")
def test_rows_that_begin_alike_and_repeat_themselves(engine):
    """Without states, they would share a page, and check drafts."""
    proto, stem = hybrids.with_operators(), prompts_of(10)[0] * 7
    prompts = [stem, [*stem, 3]]
    check_steps(generate(engine, proto, prompts, "-n", 30), prompts, token_by_token(proto))


def test_perf_of_a_step(ref):
    words = ["perf", ref.save(hybrids.with_operators()), "--decode", 70, "--batch", 3, "-n", 1]
    assert "linear_attention" in ref(*words, "--json").stdout


@pytest.mark.parametrize(
    ("state", "output"),
    [
        ("float[b, 1, 4] memory", "later"),
        ("float[b, 1, 4] past_conv", "present_other"),
        ("float[b, m, 4] past_conv", "present_conv"),
        ("float[b, 1, 1] past_conv", "present_conv"),
    ],
)
def test_a_state_that_is_not_understood_is_refused_by_name(ref, state, output):
    name = state.split()[-1]
    proto = model(
        f"""(int64[b, s] input_ids, float[b, p, 4] past, {state}) => ({output}, logits, present) {{
        x = Gather(table, input_ids)
        present = Concat <axis = 1> (past, x)
        mean = ReduceMean(x, axes)
        {output} = Add({name}, mean)
        history = ReduceSum({output}, axes)
        logits = Add(x, history) }}""",
        table=normal(4, 4),
        axes=np.int64([1]),
    )
    np.save(ref.folder / "zeros.npy", np.zeros((1, 1, 4), np.float32))
    words = ["--tokens", 1, "--input", f"{name}={ref.folder}/zeros.npy"]
    assert f"[{name}] are a state" in ref("generate", ref.save(proto), *words, status=2).stderr
