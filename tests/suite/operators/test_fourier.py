"""DFT and STFT against NumPy, at lengths where the whole matrix could not be held."""

import numpy as np
import pytest
from harness import model, normal, relative_error


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [1, 2, 61, 67, 400, 1024])
@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.slow("emulated")
def test_a_fixed_length(engine, length, inverse):
    proto = model(f"(float[b, {length}, 2] x) => (y) {{ y = DFT <inverse = {inverse}> (x) }}")
    x = normal(3, length, 2)
    z = np.float64(x).view(np.complex128)[..., 0]
    engine.check(proto, [([x], [parts((np.fft.ifft if inverse else np.fft.fft)(z))])], rtol=1e-6)


def test_one_program_serves_every_length(engine):
    proto = model(
        """(float[b, n, 1] x) => (y, back) { y = DFT <onesided = 1> (x)
            shape = Shape (x) length = Gather (shape, one)
            back = DFT <onesided = 1, inverse = 1> (y, length) }""",
        one=np.int64(1),
    )
    signals = [normal(2, length, 1) for length in (1, 2, 7, 32, 33, 100)]
    sets = [([x], [parts(np.fft.rfft(np.float64(x[..., 0]))), x]) for x in signals]
    log = engine("test", engine.case(proto, sets), "--atol", 1e-5, "--log-level", "debug").stderr
    assert log.count("built a program") == 1


@pytest.mark.parametrize("declared", ["n", 160_000])
@pytest.mark.targets("cpu", "gpu")
def test_ten_seconds_of_sound_at_once(engine, declared):
    proto = model(f"(float[1, {declared}, 1] x) => (y) {{ y = DFT <onesided = 1> (x) }}")
    x = normal(1, 160_000, 1)
    want = parts(np.fft.rfft(np.float64(x[..., 0])))
    assert relative_error(engine.run(proto, [x])[0], want) < 1e-7


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("element", "error"), [("double", 1e-13), ("float16", 1e-3)])
@pytest.mark.slow("emulated")
def test_any_axis_of_an_odd_number_of_signals(engine, axis, element, error):
    proto = model(f"({element}[a, 15, 67, 2] x) => (y) {{ y = DFT (x, , k) }}", k=np.int64(axis))
    x = normal(7, 15, 67, 2, dtype=element)
    want = np.fft.fft(np.float64(x).view(np.complex128), axis=axis).view(np.float64)
    assert relative_error(engine.run(proto, [x])[0], want) < error


def test_no_signals(engine):
    proto = model("(float[b, n, 1] x) => (y) { y = DFT (x) }")
    assert engine.run(proto, [normal(0, 6, 1)])[0].shape == (0, 6, 2)


def test_a_spectrogram(engine):
    window = np.float32(np.hanning(400))
    proto = model("(float[b, n, 1] x) => (y) { y = STFT (x, hop, w) }", hop=np.int64(160), w=window)
    x = normal(2, 1000, 1)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, 1)[:, ::160] * window
    engine.check(proto, [([x], [parts(np.fft.rfft(np.float64(frames)))])])
