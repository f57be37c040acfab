// DFT and STFT, their window functions, and MelWeightMatrix.

#include <cmath>
#include <numbers>

#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

constexpr double kTurn = 2 * std::numbers::pi;

/// The last axis of `x` holds the parts of a number. `axis` is cut or padded to `length`.
Formula transform(NodeContext& n, Formula x, int axis, const Dim& length, bool is_inverse,
                  bool is_one_sided) {
  const Dim parts = n.fixed(x->dim(-1)), half = floor_div(length, 2) + 1;
  const bool gives_reals = is_inverse && is_one_sided;
  if (parts != 1 && parts != 2)
    reject("the last axis must hold a real or a complex number, found {} values", parts);
  n.require(Check::AtMost, 1, length, "the transform's length must be positive");
  n.require(Check::AtMost, length, op::Fft::kLongest, "the axis is too long");
  const Dim terms = minimum(x->dim(axis), gives_reals ? half : length);
  const Shape before = sublist(x->shape(), 0, axis),
              after = sublist(x->shape(), axis + 1, x->rank() - 1);
  const Dim outer = product(before), inner = product(after);
  Formula signals = x.slice(axis, 0, terms).wide().reshape({outer, terms, inner, parts});
  // The terms that are left out mirror all but the first and the middle one.
  if (gives_reals)
    signals = (n.along({terms, 1, 1}, 0) * 2 % length).equals(0).choose(signals, signals * 2);
  Formula result = n(n.add(op::Fft{is_inverse}, {n.pad(signals, 1, length, 0)},
                           {signals->dtype(), {outer, length, inner, 2}}));
  if (is_one_sided) result = is_inverse ? result.slice(3, 0, 1) : result.slice(1, 0, half);
  return result.reshape(joined(joined(before, {result->dim(1)}), joined(after, {result->dim(3)})))
      .as(x->dtype());
}

Value fourier(NodeContext& n) {
  const int last = n[0]->rank() - 1;
  const int axis = to_axis(n.opset() < 20   ? n.integer("axis", 1)
                           : n.has_input(2) ? static_cast<int64_t>(n.number(2))
                                            : -2,
                           last + 1);
  if (axis == last) reject("the axis must not be the last, which holds the parts of a number");
  const bool is_inverse = n.flag("inverse"), is_one_sided = n.flag("onesided");
  const Dim length = n.has_input(1)               ? n.count(1)
                     : is_inverse && is_one_sided ? 2 * (n[0]->dim(axis) - 1)
                                                  : n[0]->dim(axis);
  return transform(n, n[0], axis, length, is_inverse, is_one_sided);
}

Value short_time_fourier(NodeContext& n) {
  const Formula signal = n[0]->rank() == 2 ? n[0].unsqueeze({2}) : n(n.input(0, 3));
  const Dim step = n.count(1), length = n.has_input(3)   ? n.count(3)
                                        : n.has_input(2) ? n.input(2, 1)->dim(0)
                                                         : signal->dim(1);
  n.require(Check::AtMost, 1, step, "the step must be positive");
  n.require(Check::AtMost, length, signal->dim(1), "a frame must fit in the signal");
  const Shape places = {maximum(floor_div(signal->dim(1) - length, step) + 1, 0), length};
  Formula frames = n(n.take(signal, 1, n.along(places, 0) * step + n.along(places, 1)));
  if (n.has_input(2))
    frames = frames *
             n(n.conform(n[2], {length}, "the window must be as long as a frame")).unsqueeze({1});
  return transform(n, frames, 2, length, false, n.flag("onesided", true));
}

Importer cosine_window(double constant, double first, double second) {
  return [=](NodeContext& n) {
    const Dim length = n.count(0);
    const Formula angle = n.along({length}, 0).as(DType::F64) * kTurn /
                          (n.flag("periodic", true) ? length : maximum(length - 1, 1));
    return (constant - angle.map(Cos) * first + (angle * 2).map(Cos) * second)
        .as(n.dtype("output_datatype", DType::F32));
  };
}

/// A triangle over the bins for each band. Their corners are evenly spaced in mels.
Value mel_weights(NodeContext& n) {
  const Dim bands = n.count(0), length = n.count(1);
  const Shape shape = {floor_div(length, 2) + 1, bands};
  const auto real = [&](int index) { return n.scalar_input(index).as(DType::F64); };
  const Formula low = (real(3) / 700).map(Log1p),
                step = ((real(4) / 700).map(Log1p) - low) / (bands + 2);
  const auto corner = [&](int number) {
    const Formula hertz =
        (low + (n.along(shape, 1) + number).as(DType::F64) * step).map(Expm1) * 700;
    return (hertz * (length + 1) / real(2)).map(Floor);
  };
  const Formula bin = n.along(shape, 0).as(DType::F64), left = corner(0), centre = corner(1),
                right = corner(2);
  const Formula slope =
      (bin < centre)
          .choose((bin - left) / (centre - left).max(1), (right - bin) / (right - centre).max(1));
  return bin.equals(centre).choose(1, slope.max(0)).as(n.dtype("output_datatype", DType::F32));
}

const Registration kDftOperators([](Domains& to) {
  to.standard.add("DFT", 17, fourier);
  to.standard.add("STFT", 17, short_time_fourier);
  for (const char* name : {"DFT", "STFT"})
    to.standard.limit(name,
                      "An FFT in float64. It is several times slower where the length has a prime "
                      "factor above 61 or, on the GPU, is open");
  to.standard.add("HannWindow", 17, cosine_window(0.5, 0.5, 0));
  to.standard.add("HammingWindow", 17, cosine_window(25.0 / 46, 21.0 / 46, 0));
  to.standard.add("HammingWindow", 29, [](NodeContext& n) {
    return cosine_window(n.real("alpha", 0.54F), n.real("beta", 0.46F), 0)(n);
  });
  to.standard.add("BlackmanWindow", 17, cosine_window(0.42, 0.5, 0.08));
  to.standard.add("MelWeightMatrix", 17, mel_weights);
});

}  // namespace
}  // namespace kiln
