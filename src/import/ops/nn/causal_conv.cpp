// CausalConvWithState, both the standard one and com.microsoft's: a depthwise convolution along
// time, whose last inputs are carried from one call to the next.

#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// Of `history` [B, T, C], which starts with the state, by `weights` [taps, C].
Formula convolve_in_time(NodeContext& n, const Formula& history, const Formula& weights,
                         const Dim& length, int64_t dilation) {
  // So few taps are pointwise work, which joins the kernels around it.
  constexpr int64_t kFewTaps = 16;
  const int64_t taps = weights->dim(0).offset();
  if (taps > kFewTaps) {
    const Shape places = {length, taps};
    const Value patches = n.take(history, 1, n.along(places, 0) + n.along(places, 1) * dilation);
    return (n(patches).wide() * weights).sum({2});
  }
  const auto term = [&](int64_t tap) {
    return history.slice(1, tap * dilation, length).wide() * weights.at(0, tap);
  };
  Formula sum = term(0);
  for (int64_t tap = 1; tap < taps; ++tap) sum = sum + term(tap);
  return sum;
}

Outputs causal_conv(NodeContext& n) {
  n.only("ndim", 1);
  n.only("state_channels_last", -1);
  for (const char* name : {"state_window", "state_update_capacity", "state_length",
                           "input_channels", "input_channel_offset"})
    n.only(name, 0);
  const bool is_channels_last = n.flag("channels_last");
  const Formula given = is_channels_last ? n.image(1) : n(n.input(0, 3));
  const int time_axis = is_channels_last ? 1 : 2;
  const Dim batch = given->dim(0), length = given->dim(time_axis),
            channels = product(collapsed(given->shape(), {0, time_axis}));
  const int64_t taps = n.fixed(n.input(1, 3)->dim(2)), dilation = n.positive("dilation", 1);
  if (taps < 1 || taps > INT32_MAX / dilation)
    reject("a filter of {} taps, {} apart, is not supported", taps, dilation);
  const int64_t carried = (taps - 1) * dilation;
  const auto shape_for = [&](const Dim& times) {
    Shape shape = given->shape();
    shape[time_axis] = times;
    return shape;
  };
  const auto with_channels_last = [&](const Formula& x) {
    return x.move_axis(time_axis, 1).reshape({batch, x->dim(time_axis), channels});
  };
  const auto as_given = [&](const Formula& x) {
    return x.move_axis(1, time_axis).reshape(shape_for(x->dim(1)));
  };
  const Value past = n.has_input(3)
                         ? n.conform(n[3], shape_for(carried), "the state must span the filter")
                         : n.splat({given->dtype(), shape_for(carried)}, 0);
  const Formula history = n(n.concat({with_channels_last(n(past)), with_channels_last(given)}, 1));
  const Formula weights =
      n(n.conform(n[1], {channels, 1, taps}, "there must be a filter for each channel"));
  Formula y =
      convolve_in_time(n, history, weights.squeeze({1}).transpose({1, 0}).wide(), length, dilation);
  if (n.has_input(2))
    y = y + n.widen(n.conform(n[2], {channels}, "there must be a bias for each channel"));
  if (n.choice("activation", {"none", "silu", "swish"}) != "none") y = y * y.map(ScalarOp::Sigmoid);
  return Values{as_given(y.as(given->dtype())), as_given(history.slice(1, length, carried))};
}

const Registration kCausalConvOperators([](Domains& to) {
  to.standard.add("CausalConvWithState", 27, causal_conv);
  to.microsoft.add("CausalConvWithState", 1, causal_conv);
  to.microsoft.limit("CausalConvWithState",
                     "Only one spatial axis, and none of the attributes for speculative decoding");
});

}  // namespace
}  // namespace kiln
