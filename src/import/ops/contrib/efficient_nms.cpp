// TensorRT's EfficientNMS_TRT plugin, with which detectors such as YOLOv7 are published. Its
// results have a fixed size, so the host never waits for a count.

#include <cmath>

#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The elements of `x`, [B, N, ...], at the `positions` [B, M] of each image.
Formula in_each_image(NodeContext& n, const Formula& x, const Formula& positions) {
  Shape shape = x->shape();
  shape[1] = positions->dim(1);
  Axes sources = sequence(0, x->rank());
  sources[1] = op::Gather::kIndexed;
  return n(n.gather(x, sources, {positions.placed(0, x->rank())}, shape));
}

/// Boxes [B, M, 4] with their least coordinates first.
Formula ordered_corners(NodeContext& n, const Formula& boxes) {
  const Formula a = boxes.slice(2, 0, 2), b = boxes.slice(2, 2, 2);
  return n(n.concat({a.min(b), a.max(b)}, 2));
}

/// The corners [B, M, 4] of some candidates, decoded against any anchors.
Formula boxes_of_candidates(NodeContext& n, const Formula& anchor, const Formula& label) {
  const Dim batch = n[1]->dim(0), anchors = n[1]->dim(1), classes = n[1]->dim(2);
  const Dim per_anchor = n[0]->rank() == 4 && n.fixed(n[0]->dim(2)) != 1 ? classes : 1;
  const Shape given =
      n[0]->rank() == 4 ? Shape{batch, anchors, per_anchor, 4} : Shape{batch, anchors, 4};
  const Formula all = n(n.conform(n[0], given, "there must be a box for each score"))
                          .reshape({batch, anchors * per_anchor, 4});
  Formula boxes = in_each_image(n, all, anchor * per_anchor + label % per_anchor).as(DType::F32);
  const int64_t coding = n.integer("box_coding", 0);
  if (coding != 0 && coding != 1) reject("'box_coding' must be 0 or 1, found {}", coding);
  const auto own_anchors = [&] {
    return in_each_image(n, n[2].broadcast({batch, anchors, 4}), anchor).as(DType::F32);
  };
  if (coding == 0)
    return n.has_input(2) ? ordered_corners(n, boxes) + ordered_corners(n, own_anchors()) : boxes;
  Formula centre = boxes.slice(2, 0, 2), size = boxes.slice(2, 2, 2);
  if (n.has_input(2)) {
    const Formula base = own_anchors();
    centre = centre * base.slice(2, 2, 2) + base.slice(2, 0, 2);
    size = size.map(ScalarOp::Exp) * base.slice(2, 2, 2);
  }
  return n(n.concat({centre - size / 2, centre + size / 2}, 2));
}

/// Whether each of the boxes [B, M, 4], which come best first, is kept among those of its `group`.
/// That is below `groups` for all that count.
Formula survivors(NodeContext& n, const Formula& boxes, const Formula& group, const Dim& groups) {
  const Dim batch = group->dim(0), count = group->dim(1);
  const Shape by_group = {batch, groups, count};
  const Formula order = n(n.argsort(group, 1));
  const Formula sizes = group.unsqueeze({1}).equals(n.along(by_group, 1)).as(DType::I64).sum({2});
  const Formula starts = n(n.scan(sizes, Reducer::Sum, 1)) - sizes;
  const Formula members = (starts.unsqueeze({2}) + n.along(by_group, 2)).min(count - 1);
  const Formula grouped = in_each_image(n, in_each_image(n, ordered_corners(n, boxes), order),
                                        members.reshape({batch, groups * count}));
  // The plugin also drops a box that is on the very threshold.
  const float threshold = std::nextafter(n.get<float>("iou_threshold"), -HUGE_VALF);
  const Values operands = {grouped.reshape({batch * groups, count, 4}),
                           sizes.reshape({batch * groups}), n.scalar(DType::F32, threshold)};
  const Formula is_kept = n(n.add(op::Nms{}, operands, {DType::Bool, {batch * groups, count}}));
  const Formula own = group.min(groups - 1),
                place = n(n.argsort(order, 1)) - in_each_image(n, starts, own);
  return (group < groups) &
         in_each_image(n, is_kept.reshape({batch, groups * count}), own * count + place);
}

Outputs efficient_nms(NodeContext& n) {
  // As in the plugin, only so many of each image's best scores are candidates.
  constexpr int64_t kMostCandidates = 5000;
  n.choice("plugin_version", {"1"});
  n.ignore("plugin_namespace");
  const Formula given = n(n.input(1, 3)).as(DType::F32);
  const Dim batch = given->dim(0), classes = given->dim(2), all = given->dim(1) * classes;
  n.require(Check::AtMost, 1, all, "there must be a score");
  const Formula scores = n.flag("score_activation") ? given.map(ScalarOp::Sigmoid) : given;
  const Formula passes = (scores >= n.get<float>("score_threshold")) &
                         !n.along({classes}, 0).equals(n.integer("background_class", -1));
  const auto flat = [&](const Formula& x) { return x.reshape({batch, all}); };
  const Formula best = n(n.argsort(flat(passes.choose(given, -HUGE_VAL)), 1, true))
                           .slice(1, 0, minimum(all, kMostCandidates));
  const Formula label = best % classes, boxes = boxes_of_candidates(n, best / classes, label);
  const Dim groups = n.flag("class_agnostic") ? 1 : classes;
  const Formula is_kept = survivors(
      n, boxes, in_each_image(n, flat(passes), best).choose(label % groups, groups), groups);

  const int64_t most = n.positive("max_output_boxes");
  const Formula found = is_kept.as(DType::I64).reduce(Reducer::Sum, {1}).min(most);
  const Formula kept =
      n(n.pad(n.argsort(is_kept, 1, true), 1, maximum(best->dim(1), most), 0)).slice(1, 0, most);
  const auto output = [&](const Formula& x, DType dtype) {
    const Formula exists = (n.along({most}, 0) < found).placed(0, x->rank());
    return exists.choose(in_each_image(n, x, kept), 0).as(dtype);
  };
  return Values{found.as(DType::I32), output(boxes, n[0]->dtype()),
                output(in_each_image(n, flat(scores), best), n[0]->dtype()),
                output(label, DType::I32)};
}

const Registration kEfficientNmsOperators([](Domains& to) {
  // ONNX GraphSurgeon leaves the domain out.
  for (OperatorDomain* domain : {&to.standard, &to.tensorrt})
    domain->add("EfficientNMS_TRT", 1, efficient_nms);
});

}  // namespace
}  // namespace kiln
