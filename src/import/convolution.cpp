// A convolution is its weights times a matrix with a column for each window.

#include <array>

#include "import/registry.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// One spatial axis.
struct Window {
  Dim taps, before, after;
  int64_t stride, dilation;

  Dim span() const { return (taps - 1) * dilation + 1; }
};

Extents per_axis(NodeContext& n, std::string_view name, size_t count, int64_t least) {
  Extents values = n.find<Extents>(name).value_or(Extents(count, least));
  if (values.size() != count || std::ranges::min(values) < least) {
    reject("'{}' must hold {} values of at least {}, found {}", name, count, least,
           bracketed(values));
  }
  return values;
}

std::vector<Window> windows_of(NodeContext& n, Value x, Value weights) {
  n.ignore("kernel_shape");
  const size_t count = x->rank() - 2;
  const Extents strides = per_axis(n, "strides", count, 1),
                dilations = per_axis(n, "dilations", count, 1),
                pads = per_axis(n, "pads", 2 * count, 0);
  const std::string mode = n.find<std::string>("auto_pad").value_or("NOTSET");
  if (!contains(std::array{"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}, mode))
    reject("'auto_pad' cannot be {}", mode);
  return mapped(sequence(0, static_cast<int>(count)), [&](int i) {
    Window window{weights->dim(i + 2), pads[i], pads[i + count], strides[i], dilations[i]};
    if (!mode.starts_with("SAME")) return window;
    const Dim total = maximum((ceil_div(x->dim(i + 2), window.stride) - 1) * window.stride +
                                  window.span() - x->dim(i + 2),
                              0);
    window.before = mode == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
    window.after = total - window.before;
    return window;
  });
}

/// [N, C, taps..., positions...]
Value unfold(NodeContext& n, Value x, const std::vector<Window>& windows) {
  const int count = static_cast<int>(windows.size());
  Shape shape = joined({x->dim(0), x->dim(1)},
                       mapped(windows, [](const Window& window) { return window.taps; }));
  for (int i = 0; i < count; ++i) {
    Type margin = x->type;
    margin.shape[i + 2] = windows[i].before;
    x = n.pad(n.concat({n.splat(margin, 0), x}, i + 2), i + 2,
              windows[i].before + x->dim(i + 2) + windows[i].after, 0);
    n.require(Check::AtMost, windows[i].span(), x->dim(i + 2),
              "the kernel must fit in the padded input");
    shape.push_back(
        maximum(floor_div(x->dim(i + 2) - windows[i].span(), windows[i].stride) + 1, 0));
  }
  const auto along = [&](int axis, int64_t step) {
    Shape line(shape.size(), 1);
    line[axis] = shape[axis];
    return n.apply(Mul, {n.iota(line, axis), n.size(step)});
  };
  const Values coordinates = mapped(sequence(0, count), [&](int i) {
    return n.apply(Add,
                   {along(2 + i, windows[i].dilation), along(2 + count + i, windows[i].stride)});
  });
  return n.gather(x, joined({0, 1}, Axes(count, op::Gather::kIndexed)), coordinates, shape);
}

Value convolve(NodeContext& n) {
  const Value x = n.input(0), weights = n.input(1, x->rank());
  if (x->rank() < 3) reject("the input must have a batch, channels and at least one more axis");
  const int64_t groups = n.integer("group", 1);
  if (groups < 1) reject("'group' must be positive, found {}", groups);
  n.require(Check::Equal, x->dim(1), weights->dim(1) * groups,
            "the weights must have the input's channels");
  const Dim filters =
      n.divide_evenly(weights->dim(0), groups, "the groups must divide the filters");
  const Dim depth = product(sublist(weights->shape(), 1, x->rank()));

  const Value patches = unfold(n, x, windows_of(n, x, weights));
  const Shape positions = sublist(patches->shape(), x->rank(), patches->rank());
  const Value sums = n.matmul(n.reshape(weights, {groups, filters, depth}),
                              n.reshape(patches, {x->dim(0), groups, depth, product(positions)}));
  const Value result = n.reshape(sums, joined({x->dim(0), weights->dim(0)}, positions));
  if (!n.has_input(2)) return result;
  const Value bias =
      n.conform(n.input(2), {weights->dim(0)}, "there must be a bias for each filter");
  return n.apply(Add, {result, n.unsqueeze(bias, sequence(1, x->rank() - 1))});
}

}  // namespace

void add_convolution_operators(Domain& standard) { standard.add("Conv", 1, convolve); }

}  // namespace kiln
