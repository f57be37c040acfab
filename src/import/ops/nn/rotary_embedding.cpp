// RotaryEmbedding (RoPE), both the standard one and com.microsoft's, and its MRotaryEmbedding.

#include <algorithm>

#include "import/ops/nn/attention_common.h"
#include "support/text.h"

namespace kiln {
namespace {

/// Rotates an input of either layout, and gives it back in the same.
Value rotate_input(NodeContext& n, const Dim& heads, Value cos, Value sin) {
  const bool is_packed = n.input(0)->rank() == 3;
  const Value x = is_packed ? split_heads(n, n.input(0), heads) : n.input(0, 4);
  const int64_t given = n.integer("rotary_embedding_dim", 0);
  n.require(Check::Equal, given == 0 ? x->dim(3) : given, 2 * cos->dim(2),
            "the rotated channels must be twice the tables' width");
  const Value rotated = rotate(n, x, cos, sin, n.flag("interleaved"));
  return is_packed ? join_heads(n, n.transpose(rotated, {0, 2, 1, 3})) : rotated;
}

Value standard_rotary(NodeContext& n) {
  n.ignore("num_heads");
  const auto angles = [&](int index) {
    return n.has_input(3) ? rows_at(n, n.input(index, 2), n.input(3, 2)) : n.input(index, 3);
  };
  return rotate_input(n, n.input(0)->rank() == 3 ? head_count(n, "num_heads") : 1, angles(1),
                      angles(2));
}

/// For com.microsoft's operators, which can leave it to the tables.
Dim heads_to_rotate(NodeContext& n) {
  n.ignore("is_packed_batching");
  const int64_t stated = n.integer("num_heads", 0);
  if (n[0]->rank() != 3 || stated > 0) return stated;
  if (n.integer("rotary_embedding_dim", 0) != 0) reject("'rotary_embedding_dim' needs 'num_heads'");
  return n.divide_evenly(n[0]->dim(2), 2 * n.input(2, 2)->dim(1),
                         "twice the tables' width must divide the input's");
}

Value microsoft_rotary(NodeContext& n) {
  n.ignore("scale");
  const Value x = n.input(0), cos = n.input(2, 2), sin = n.input(3, 2);
  const Dim length = x->dim(to_axis(-2, x->rank()));
  Value positions = n.cast(n.input(1), DType::I64);
  if (positions->rank() < 2) {
    positions = n.apply(ScalarOp::Add, {n.iota({1, length}, 1), n.reshape(positions, {})});
  } else {
    positions = n.conform(positions, {x->dim(0), length},
                          "there must be one offset, or a position for every token");
  }
  return rotate_input(n, heads_to_rotate(n), rows_at(n, cos, positions),
                      rows_at(n, sin, positions));
}

/// Multimodal RoPE. A token has a position in time, height and width, and each pair of channels
/// turns by one of the three.
Value multimodal_rotary(NodeContext& n) {
  constexpr int kStreams = 3;
  const int64_t pairs = n.fixed(n.input(2, 2)->dim(1)), layout = n.integer("mrope_layout", 0);
  if (layout != 0 && layout != 1) reject("'mrope_layout' must be 0 or 1, found {}", layout);
  const auto sections = n.get<Extents>("mrope_section");
  const auto fits = [&](int64_t section) { return section >= 0 && section <= pairs; };
  if (sections.size() != kStreams || !std::ranges::all_of(sections, fits) ||
      sections[0] + sections[1] + sections[2] != pairs)
    reject("'mrope_section' must divide {} pairs into three, found {}", pairs, bracketed(sections));
  const Formula pair = n.along({pairs}, 0), turn = pair % kStreams;
  const Formula in_sections =
      (pair >= sections[0]).as(DType::I64) + (pair >= sections[0] + sections[1]).as(DType::I64);
  const Formula in_turns =
      (pair / kStreams < turn.equals(1).choose(pair.like(sections[1]), sections[2]))
          .choose(turn, 0);
  const Value streams =
      n.conform(n[1], {kStreams, n[0]->dim(0), n[0]->dim(to_axis(-2, n[0]->rank()))},
                "there must be three positions for every token");
  const Value positions =
      n.move_axis(n.take(streams, 0, layout == 0 ? in_sections : in_turns), 0, 2);
  const auto angles = [&](int index) {
    const Value table = n.conform(n[index], n[2]->shape(), "the two tables must have one shape");
    return n(n.gather(table, {op::Gather::kIndexed, 2}, {positions}, positions->shape(),
                      "a position must be a row of the rotary tables"))
               .wide() *
           n.real("scale", 1);
  };
  return rotate_input(n, heads_to_rotate(n), angles(2), angles(3));
}

const Registration kRotaryEmbeddingOperators([](Domains& to) {
  to.standard.add("RotaryEmbedding", 23, standard_rotary);
  to.microsoft.add("RotaryEmbedding", 1, microsoft_rotary);
  to.microsoft.add("MRotaryEmbedding", 1, multimodal_rotary);
});

}  // namespace
}  // namespace kiln
