#include "padding/remove_padding.h"

#include <ranges>
#include <utility>

#include "padding/score_check.h"
#include "padding/terms.h"
#include "support/algorithm.h"

namespace kiln::padding {
namespace {

/// The same operation on packed tensors, whose features lie as these layouts say.
Op packed_op(Op op, const TokenLayout& result, const std::optional<TokenLayout>& first_operand) {
  const auto renumber = [&](Axes& axes) {
    for (int& axis : axes) {
      if (axis != op::Gather::kIndexed) axis = result.packed_axis(axis);
    }
  };
  const auto keep = [](const Axes& axes, const TokenLayout& layout) {
    return mapped(layout.feature_axes(), [&](int axis) { return axes[axis]; });
  };
  if (auto* transpose = std::get_if<op::Transpose>(&op)) {
    transpose->order = joined({0}, mapped(keep(transpose->order, result), [&](int axis) {
                                return first_operand.value().packed_axis(axis);
                              }));
  } else if (auto* slice = std::get_if<op::Slice>(&op)) {
    slice->starts = joined({0}, select(slice->starts, result.feature_axes()));
    slice->steps = joined({1}, select(slice->steps, result.feature_axes()));
  } else if (auto* gather = std::get_if<op::Gather>(&op)) {
    if (first_operand) gather->sources = keep(gather->sources, *first_operand);
    renumber(gather->sources);
    if (first_operand) gather->sources = joined({0}, gather->sources);
  } else if (auto* concat = std::get_if<op::Concat>(&op)) {
    concat->axis = result.packed_axis(concat->axis);
  } else {
    std::visit(
        [&](auto& any) {
          if constexpr (requires { any.axes; }) renumber(any.axes);
        },
        op);
  }
  return op;
}

/// Rewrites one region. Each of its nodes gets a packed form, and is unpacked for other readers.
/// What leads up to it is packed too, as far back as that is token-wise.
class Packer {
 public:
  Packer(const Graph& graph, const Region& region, bool keeps_padding)
      : graph_(graph),
        region_(region),
        keeps_padding_(keeps_padding),
        reads_input_(graph.depends_on(&Node::is<op::Input>)),
        packed_(graph.size()) {}

  /// Any check becomes one more output.
  Graph run() && {
    // Tools compare a value with the model's at every position, which an unpacked one lacks.
    for (const Value node : graph_.nodes()) {
      if (region_.axes[node->id]) node->aliases.clear();
    }
    return Rewriter::rebuild(
        graph_, {.merge_duplicates = true},
        [&](Rewriter& b, Value old) { return translate(b, old); },
        [&](Rewriter&, Values& outputs) {
          if (const Value check = check_->finish(region_)) outputs.push_back(check);
        });
  }

 private:
  struct Known {
    TokenAxes axes;
    Value packed;
  };

  Value translate(Rewriter& b, Value old) {
    if (const std::optional<TokenAxes>& axes = region_.axes[old->id]) {
      if (!sequences_) start(b);
      const Value packed = old->is<op::Attention>() ? attend(b, old) : repeat(b, old, *axes, 0);
      packed_[old->id].push_back({*axes, packed});
      const bool is_gated = region_.is_gated[old->id] && !keeps_padding_;
      return is_gated ? b.copy(old) : sequences_->unpack(packed, old->shape(), *axes);
    }
    const auto read = std::ranges::find(region_.reads, old, &PartialRead::reader);
    if (read == region_.reads.end()) return b.copy(old);
    if (read->kind == PartialRead::Position) return read_position(b, old, read->axes);
    if (read->kind == PartialRead::Keys && !keeps_padding_)
      check_->add(KeyMask::of(old).value(), b[old->inputs[0]], b[old->inputs[1]]);
    return b.copy(old);
  }

  void start(Rewriter& b) {
    translate_masks_first(b);
    sequences_.emplace(graph_, b, region_, keeps_padding_);
    terms_.emplace(graph_, b, sequences_->positions, keeps_padding_);
    check_.emplace(b, *sequences_);
  }

  /// What decides the sequences may come late in the graph. Taking it in order keeps the stack
  /// flat.
  void translate_masks_first(Rewriter& b) const {
    std::vector<bool> is_needed(graph_.size());
    const auto need = [&](const Values& values) {
      for (const Value x : values) is_needed[x->id] = !region_.is_late[x->id];
    };
    for (const KeyMask& mask : region_.masks) need(mask.parts());
    for (const PartialRead& read : region_.reads) {
      need(read.kind == PartialRead::Keys ? KeyMask::of(read.reader).value().parts()
                                          : read.reader->inputs);
    }
    for (const Value node : std::views::reverse(graph_.nodes())) {
      if (is_needed[node->id]) need(node->inputs);
    }
    for (const Value node : graph_.nodes()) {
      if (is_needed[node->id]) b[node];
    }
  }

  Value pack(Rewriter& b, Value old, const TokenAxes& axes, int depth) {
    constexpr int kDeepest = 256;
    std::vector<Known>& known = packed_[old->id];
    if (const auto found = std::ranges::find(known, axes, &Known::axes); found != known.end())
      return found->packed;
    // What is the same for every sequence, such as rotary's tables, is computed once and looked up.
    const bool is_per_token = axes.length && (axes.batch || region_.batch == 1) &&
                              (reads_input_[old->id] || old->is_view());
    const auto is_inside = [&](Value x) { return region_.axes[x->id].has_value(); };
    const bool goes_on = (is_per_token || old->is<op::Broadcast>()) && depth < kDeepest &&
                         std::ranges::none_of(old->inputs, is_inside) && is_tokenwise(old, axes);
    const Origins outer = std::exchange(b.origins, old->origins);
    const Value packed = goes_on ? repeat(b, old, axes, depth + 1) : sequences_->pack(b[old], axes);
    b.origins = outer;
    known.push_back({axes, packed});
    return packed;
  }

  /// A token-wise node, on its packed operands.
  Value repeat(Rewriter& b, Value old, const TokenAxes& axes, int depth) {
    const TokenLayout layout(old->shape(), axes);
    const Shape shape = joined({sequences_->tokens}, layout.features());
    Values operands;
    std::optional<TokenLayout> first_operand;
    for (int i = 0; i < std::ssize(old->inputs); ++i) {
      const Value x = old->inputs[i];
      const TokenAxes own = axes_in_operand(old, i, axes).value();
      operands.push_back(own.is_empty() ? b[x] : pack(b, x, own, depth));
      if (i == 0 && !own.is_empty()) first_operand.emplace(x->shape(), own);
    }
    if (!old->is<op::Broadcast>())
      return b.add(packed_op(old->op, layout, first_operand), operands, {old->dtype(), shape});
    Shape thin = shape;
    if (!first_operand) thin[0] = 1;
    for (const int axis : layout.feature_axes()) {
      if (old->inputs[0]->dim(axis) == 1) thin[layout.packed_axis(axis)] = 1;
    }
    return b.broadcast(b.reshape(operands[0], thin), shape);
  }

  Value attend(Rewriter& b, Value old) {
    const Dim& tokens = sequences_->tokens;
    Values operands = mapped(sublist(old->inputs, 0, 3), [&](Value x) {
      return b.reshape(pack(b, x, token_axes_of(x->shape(), 2), 0), {tokens, x->dim(1), x->dim(3)});
    });
    if (!keeps_padding_) check_->add(*region_.mask_of(old), operands[0], operands[1]);
    for (const Value term : terms_of(old)) operands.push_back((*terms_)(term));
    operands.push_back(sequences_->offsets);
    const Value result =
        b.add(old->op, operands, {old->dtype(), {tokens, old->dim(2), old->dim(3)}});
    const TokenLayout layout(old->shape(), region_.axes[old->id].value());
    return b.reshape(result, joined({tokens}, layout.features()));
  }

  /// A matmul would read a slice in place, and so have every position unpacked.
  Value read_position(Rewriter& b, Value old, const TokenAxes& axes) {
    const Value x = old->inputs[0];
    op::Slice slice = *old->as<op::Slice>();
    const Dim position = std::exchange(slice.starts[axes.length.value().axis], 0);
    return b.add(slice, {sequences_->unpack_at(pack(b, x, axes, 0), x->shape(), axes, position)},
                 old->type);
  }

  const Graph& graph_;
  const Region& region_;
  const bool keeps_padding_;
  std::vector<bool> reads_input_;
  std::vector<std::vector<Known>> packed_;  // For each node.
  std::optional<Sequences> sequences_;
  std::optional<RotatedTerms> terms_;
  std::optional<ScoreCheck> check_;
};

std::optional<Obstacle> find_obstacle(const Graph& graph, const Region& region,
                                      const PassSet& passes, bool batch_invariant) {
  if (!passes.has(Pass::RemovePadding)) return Obstacle{Obstacle::Disabled};
  if (region.obstacle) {
    return Obstacle{region.obstacle_is_output ? Obstacle::Output : Obstacle::Reader,
                    graph.origin_of(region.obstacle)};
  }
  std::vector<KeyMask> masks = region.masks;
  for (const PartialRead& read : region.reads) {
    if (read.kind == PartialRead::Keys) masks.push_back(KeyMask::of(read.reader).value());
  }
  const auto lesser = std::ranges::find(masks, false, &KeyMask::is_certain);
  if (!batch_invariant || lesser == masks.end()) return std::nullopt;
  return Obstacle{Obstacle::LesserMask, graph.origin_of(lesser->attention())};
}

}  // namespace

PackedGraph remove_padding(const Graph& optimised, const PassSet& passes, bool batch_invariant) {
  constexpr size_t kMostRegions = 8;
  PackedGraph result;
  std::optional<Graph> graph = with_plain_terms(optimised);
  if (!graph) return result;
  // A group that has been packed is not found again.
  size_t kept = 0;
  while (result.obstacles.size() < kMostRegions) {
    const auto groups = find_masked_attentions(*graph);
    if (kept == groups.size()) break;
    const Region region(*graph, groups[kept]);
    const auto& obstacle =
        result.obstacles.emplace_back(find_obstacle(*graph, region, passes, batch_invariant));
    if (obstacle && !batch_invariant) {
      ++kept;
    } else {
      graph = Packer(*graph, region, obstacle.has_value()).run();
    }
  }
  if (kept == result.obstacles.size()) return result;
  result.checks = static_cast<int>(graph->outputs.size() - optimised.outputs.size());
  result.graph = simplify(*graph, passes);
  return result;
}

}  // namespace kiln::padding
