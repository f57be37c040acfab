// Pad and CenterCropPad.

#include "import/registry.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

Value pad_axis(NodeContext& n, Formula x, int axis, const Dim& before, const Dim& after,
               const std::string& mode, Value filler) {
  if (before == 0 && after == 0) return x;
  const Dim cut = maximum(-before, 0), length = x->dim(axis) - cut - maximum(-after, 0),
            added = maximum(before, 0);
  const bool both_cuts_and_adds = length != x->dim(axis) && added + maximum(after, 0) != 0;
  if (mode == "constant" && both_cuts_and_adds && !is_nonnegative(length)) {
    // One side may cut into what the other adds.
    const Dim total = x->dim(axis) + before + after, kept = maximum(length, 0),
              leading = minimum(added, maximum(total, 0));
    n.require(Check::AtMost, 0, total, "negative padding must not remove more than the axis has");
    return n.surround(x.slice(axis, minimum(cut, x->dim(axis)), kept), axis, leading,
                      maximum(total - kept - leading, 0), filler);
  }
  n.require(Check::AtMost, 0, length, "negative padding must not remove more than the axis has");
  x = x.slice(axis, cut, condensed(length));
  if (mode == "constant") return n.surround(x, axis, added, maximum(after, 0), filler);
  n.require(Check::AtMost, minimum(added + maximum(after, 0), 1), length,
            "only a constant can pad an empty axis");
  const Formula place = n.along({condensed(added + length + maximum(after, 0))}, 0) - added;
  const Dim period = maximum(2 * length - 2, 1);
  const Formula source = mode == "edge"   ? place.clamp(0, length - 1)
                         : mode == "wrap" ? place % length
                                          : (place % period).min(period - place % period);
  return n.in_range(n.take(x, axis, source));
}

Value pad(NodeContext& n) {
  Formula x = n[0];
  const std::string mode = n.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Shape pads = n.opset() < 11 ? to_shape(n.get<Extents>("pads")) : n.bounds(1);
  const Axes axes = n.has_input(3) ? to_axes(n.integers(3), x->rank()) : sequence(0, x->rank());
  if (pads.size() != 2 * axes.size())
    reject("expected {} pads, found {}", 2 * axes.size(), bracketed(pads));
  const bool has_filler = n.has_input(2) && n[2]->type.count() != 0;
  const Value filler =
      has_filler ? n.scalar_input(2) : x.like(n.opset() < 11 ? n.real("value", 0) : 0);
  for (size_t i = 0; i < axes.size(); ++i)
    x = n(pad_axis(n, x, axes[i], pads[i], pads[axes.size() + i], mode, filler));
  return x;
}

Value crop_or_pad(NodeContext& n) {
  Formula x = n[0];
  const Shape sizes = n.new_sizes(1);
  const auto stated = n.find<Extents>("axes");
  const Axes axes = stated ? to_axes(*stated, x->rank()) : sequence(0, x->rank());
  if (sizes.size() != axes.size())
    reject("expected {} sizes, found {}", axes.size(), bracketed(sizes));
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim kept = minimum(sizes[i], x->dim(axes[i])), before = floor_div(sizes[i] - kept, 2);
    x = x.slice(axes[i], floor_div(x->dim(axes[i]) - kept, 2), kept);
    x = n(n.surround(x, axes[i], before, sizes[i] - kept - before, x.like(0)));
  }
  return x;
}

const Registration kPadOperators([](Domains& to) {
  to.standard.add("Pad", 2, pad);
  to.standard.add("CenterCropPad", 18, crop_or_pad);
});

}  // namespace
}  // namespace kiln
