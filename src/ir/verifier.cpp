#include "ir/linear_attention.h"
#include "ir/operator_rules.h"
#include "ir/products.h"
#include "ir/text_form.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln {
namespace {

/// Each call answers whether `node` keeps the rules of its operator.
struct OperatorRules {
  const Node& node;
  const Values& in = node.inputs;

  bool is_axis(int axis) const { return axis >= 0 && axis < node.rank(); }
  bool are_axes(const Axes& axes) const {
    return std::ranges::all_of(axes, [&](int axis) { return is_axis(axis); }) &&
           std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end();
  }
  bool keeps_dtype() const { return in.size() == 1 && in[0]->dtype() == node.dtype(); }
  bool keeps_or_widens_dtype() const {
    return node.dtype() == in[0]->dtype() || node.dtype() == widened(in[0]->dtype());
  }
  bool keeps_rank() const { return keeps_dtype() && in[0]->rank() == node.rank(); }
  bool normalises(const Axes& axes) const {
    return in.size() == 1 && in[0]->type == node.type && is_float(node.dtype()) && are_axes(axes);
  }

  bool operator()(const op::Input&) const { return in.empty(); }
  bool operator()(const op::Constant& constant) const {
    return in.empty() &&
           node.type == Type{constant.value.dtype(), to_shape(constant.value.shape())};
  }
  bool operator()(const op::Sizes& sizes) const {
    return in.empty() && !is_float(node.dtype()) && node.type.count() == std::ssize(sizes.values);
  }
  bool operator()(const op::Iota& iota) const {
    return in.empty() && node.dtype() == DType::I64 && is_axis(iota.axis);
  }

  bool operator()(const op::Elementwise& elementwise) const {
    const ScalarTraits& traits = traits_of(elementwise.function);
    if (std::ssize(in) != traits.arity) return false;
    const DType dtype = in.back()->dtype();
    for (size_t i = 0; i < in.size(); ++i) {
      const bool is_condition = node.applies(ScalarOp::Select) && i == 0;
      if (in[i]->type != Type{is_condition ? DType::Bool : dtype, node.shape()}) return false;
    }
    if (node.applies(ScalarOp::Bitcast)) return bits_of(dtype) == bits_of(node.dtype());
    if (node.applies(ScalarOp::Saturate))
      return dtype == DType::F32 && is_quantised_type(node.dtype());
    return traits.accepts(dtype) && (node.applies(ScalarOp::Cast) ||
                                     node.dtype() == (traits.is_predicate ? DType::Bool : dtype));
  }

  bool operator()(const op::Reduce& reduce) const {
    return keeps_rank() && are_axes(reduce.axes) &&
           node.shape() == collapsed(in[0]->shape(), reduce.axes);
  }
  // Counts that are only assumed equal may be spelled differently.
  bool operator()(const op::Reshape&) const {
    return keeps_dtype() &&
           !(in[0]->type.count().is_constant() && node.type.count().is_constant() &&
             in[0]->type.count() != node.type.count());
  }
  bool operator()(const op::Transpose& transpose) const {
    return keeps_dtype() &&
           std::ranges::is_permutation(transpose.order, sequence(0, in[0]->rank())) &&
           node.shape() == select(in[0]->shape(), transpose.order);
  }
  bool operator()(const op::LaidOut&) const {
    const Axes& layout = node.type.layout;
    return keeps_dtype() && std::ranges::is_permutation(layout, sequence(0, node.rank())) &&
           in[0]->shape() == select(node.shape(), layout);
  }
  bool operator()(const op::Broadcast&) const {
    const auto stretches = [](const Dim& from, const Dim& to) { return from == to || from == 1; };
    return keeps_dtype() && std::ranges::equal(in[0]->shape(), node.shape(), stretches);
  }
  bool operator()(const op::Slice& slice) const {
    return keeps_rank() && std::ssize(slice.starts) == node.rank() &&
           std::ssize(slice.steps) == node.rank();
  }

  bool operator()(const op::Concat& concat) const {
    if (in.empty() || !is_axis(concat.axis)) return false;
    Shape lengths;
    for (const Value part : in) {
      if (part->dtype() != node.dtype() || part->rank() != node.rank() ||
          collapsed(part->shape(), {concat.axis}) != collapsed(node.shape(), {concat.axis})) {
        return false;
      }
      lengths.push_back(part->dim(concat.axis));
    }
    // A long sum is condensed, and may since have been simplified.
    const Dim total = sum_of(lengths), &length = node.dim(concat.axis);
    return length == total || length == condensed(total) || length == maximum(total, 0);
  }

  bool operator()(const op::Fill&) const {
    const Axes last = {node.rank() - 1};
    return !in.empty() && in.size() <= 2 && node.rank() > 0 && in[0]->rank() == node.rank() &&
           in[0]->dtype() == node.dtype() &&
           collapsed(in[0]->shape(), last) == collapsed(node.shape(), last) &&
           (in.size() == 1 || (in[1]->is<op::Fill>() && in[1]->type == node.type));
  }

  bool operator()(const op::Gather& gather) const {
    const auto is_source = [&](int axis) { return axis == op::Gather::kIndexed || is_axis(axis); };
    const auto is_index = [&](Value index) {
      return index->type == Type{DType::I64, node.shape()};
    };
    return std::ssize(in) == 1 + std::ranges::count(gather.sources, op::Gather::kIndexed) &&
           in[0]->dtype() == node.dtype() && in[0]->rank() == std::ssize(gather.sources) &&
           std::ranges::all_of(gather.sources, is_source) &&
           std::all_of(in.begin() + 1, in.end(), is_index);
  }

  bool has_operands(const std::vector<Type>& types) const {
    return std::ranges::equal(in, types, {}, &Node::type);
  }

  bool operator()(const op::Scan& scan) const {
    return node.rank() == 2 && has_operands({node.type}) &&
           (scan.reducer == Reducer::Sum || scan.reducer == Reducer::Product);
  }

  bool reads_offsets() const {
    return in.size() == 1 && in[0]->dtype() == DType::I64 && in[0]->rank() == 1;
  }

  bool operator()(const op::SegmentIds&) const {
    const Atom* length = node.rank() == 1 ? node.dim(0).atom() : nullptr;
    return reads_offsets() && node.dtype() == DType::I64 && length && length->is_device_size();
  }

  bool operator()(const op::TileList& list) const {
    return reads_offsets() && list.rows > 0 && node.dtype() == DType::I32 && node.rank() == 2 &&
           node.dim(1) == op::TileList::kColumns;
  }

  bool operator()(const op::Sort&) const {
    return in.size() == 1 && in[0]->rank() == 3 &&
           node.type == Type{DType::I64, {in[0]->dim(0), in[0]->dim(1)}};
  }

  bool operator()(const op::Scatter&) const {
    if (in.size() != 4 || node.rank() != 2 || in[2]->rank() != 1) return false;
    const Type list{DType::I64, in[2]->shape()};
    return has_operands({node.type, {node.dtype(), {in[2]->dim(0), node.dim(1)}}, list, list});
  }

  bool operator()(const op::Update&) const {
    if (in.size() != 3 || node.rank() != 2 || in[1]->rank() != 2) return false;
    const Dim tokens = in[1]->dim(0);
    return has_operands({node.type, {node.dtype(), {tokens, node.dim(1)}}, {DType::I64, {tokens}}});
  }

  bool operator()(const op::Sample&) const {
    const auto is_list = [](Value x) { return x->dtype() == DType::I32 && x->rank() == 1; };
    return in.size() == 3 && in[0]->rank() == 2 && is_float(in[0]->dtype()) && is_list(in[1]) &&
           is_list(in[2]) && node.type == Type{DType::I32, {in[0]->dim(0)}};
  }

  bool operator()(const op::Unpack& unpack) const {
    return in.size() == 1 && in[0]->dtype() == DType::U32 && node.rank() == 2 &&
           in[0]->rank() == (unpack.by_columns ? 2 : 3) &&
           in[0]->dim(unpack.by_columns ? 0 : 2) == node.dim(1) && unpack.block > 0 &&
           (unpack.bits == 4 || unpack.bits == 8);
  }

  bool operator()(const op::Nms&) const {
    if (in.empty() || node.rank() != 2 || node.dtype() != DType::Bool) return false;
    const DType dtype = in[0]->dtype();
    return has_operands(
        {{dtype, joined(node.shape(), {4})}, {DType::I64, {node.dim(0)}}, {dtype, {}}});
  }

  bool operator()(const op::RoiAlign& align) const {
    if (in.empty() || in[0]->rank() != 4 || node.rank() != 4 || !is_float(node.dtype()))
      return false;
    return align.ratio >= 0 &&
           has_operands({{node.dtype(), joined(sublist(in[0]->shape(), 0, 3), {node.dim(3)})},
                         {widened(node.dtype()), {node.dim(0), 4}},
                         {DType::I64, {node.dim(0)}}});
  }

  bool operator()(const op::Fft&) const {
    if (node.rank() != 4 || node.dim(3) != 2 || !is_float(node.dtype())) return false;
    const auto has_parts = [&](int parts) {
      return has_operands({{widened(node.dtype()), joined(sublist(node.shape(), 0, 3), {parts})}});
    };
    return node.dtype() == widened(node.dtype()) && (has_parts(1) || has_parts(2));
  }

  bool operator()(const op::Recurrent& cell) const {
    if (node.rank() != 4 || !is_float(node.dtype()) || !node.dim(3).is_constant()) return false;
    const DType dtype = node.dtype();
    const Dim steps = node.dim(0) - cell.states(), directions = node.dim(1), batch = node.dim(2),
              width = node.dim(3);
    return directions * std::max(cell.gates - 1, 1) == std::ssize(cell.activations) &&
           has_operands({{dtype, {directions, steps, batch, cell.gates * width}},
                         {dtype, {directions, cell.gates * width, width}},
                         {dtype, {directions, 3 * width}},
                         {dtype, {cell.states(), directions, batch, width}},
                         {DType::I64, {batch}}});
  }

  bool operator()(const op::LinearAttention&) const {
    const auto has_heads = [](Value x) {
      return x->rank() == 4 && is_fixed(x->dim(2), INT32_MAX) && is_fixed(x->dim(3), INT32_MAX);
    };
    const auto has_axes = [](Value x) { return x->rank() > 0; };
    if ((in.size() != 6 && in.size() != 8) || !std::all_of(in.begin(), in.begin() + 4, has_heads) ||
        !std::ranges::all_of(in, has_axes))
      return false;
    const LinearAttentionSizes sizes(&node);
    const DType dtype = node.dtype();
    const Dim batch = sizes.is_packed ? 1 : sizes.sequences, length = sizes.length,
              depth = sizes.depth, heads = sizes.heads, width = sizes.width;
    std::vector<Type> operands = {
        {dtype, {batch, length, in[0]->dim(2), depth}},
        {dtype, {batch, length, in[1]->dim(2), depth}},
        {dtype, {batch, length, heads, width}},
        {dtype, {batch, length, heads, in[3]->dim(3) == 1 ? 1 : depth}},
        {dtype, {batch, length, heads}},
        {dtype, {sizes.is_packed ? in[5]->dim(0) : batch, heads, depth, width}}};
    if (sizes.is_packed) {
      operands.push_back({DType::I32, {sizes.sequences + 1}});
      operands.push_back({DType::I32, {sizes.sequences}});
    }
    return is_float(dtype) && dtype == widened(dtype) && exact_div(heads, in[1]->dim(2)) &&
           exact_div(sizes.output_heads, heads) && exact_div(sizes.output_heads, in[0]->dim(2)) &&
           node.shape() == sizes.result() && has_operands(operands);
  }

  bool operator()(const op::GroupedMatMul& grouped) const {
    if (in.size() != 3 || node.rank() != 3 || !is_float(node.dtype()) || in[0]->rank() != 3 ||
        in[1]->rank() != (grouped.bits ? 4 : 3) || !static_extents(in[1]->shape()))
      return false;
    const Dim groups = in[1]->dim(0), depth = in[0]->dim(2), columns = node.dim(2);
    Type weights{node.dtype(), {groups, columns, depth}};
    if (grouped.bits) {
      const Dim blocks = in[1]->dim(1), words = in[1]->dim(2) - grouped.head();
      if ((grouped.bits != 4 && grouped.bits != 8) || !is_less(0, words) ||
          blocks * words * (32 / *grouped.bits) != depth)
        return false;
      weights = {DType::U32, {groups, blocks, in[1]->dim(2), columns}};
    }
    return has_operands({{node.dtype(), {node.dim(0), in[0]->dim(1) == 1 ? 1 : node.dim(1), depth}},
                         weights,
                         {DType::I64, {node.dim(0), node.dim(1)}}});
  }

  bool has_types_of_product() const {
    const ProductOperands operands = ProductOperands::of(&node);
    const auto [input, weights, bias, scale, padding] = operands;
    if (!weights || operands.list() != in) return false;
    const DType dtype = input->dtype();
    const Type row{scale ? DType::F32 : node.dtype(), {node.dim(-1)}};
    if ((bias && bias->type != row) || (padding && padding->type != Type{DType::F32, {}}))
      return false;
    if (!node.is_quantised()) {
      const bool is_mixed = dtype == DType::F32 && is_narrow_float(weights->dtype());
      return (weights->dtype() == dtype || is_mixed) && keeps_or_widens_dtype();
    }
    if (!is_quantised_type(dtype) || weights->dtype() != (is_float(dtype) ? dtype : DType::I8))
      return false;
    if (node.dtype() == DType::I32) return is_integer(dtype);
    return widened(node.dtype()) == DType::F32 && scale && scale->type == row;
  }

  bool operator()(const op::QuantisedMatMul&) const { return (*this)(op::MatMul{}); }
  bool operator()(const op::MatMul&) const {
    if (in.size() < 2 || node.rank() < 2 || in[0]->rank() < 2) return false;
    const Dim depth = in[0]->dim(-1), columns = node.dim(-1);
    const Shape batch = sublist(node.shape(), 0, node.rank() - 2);
    return has_types_of_product() && in[0]->shape() == joined(batch, {node.dim(-2), depth}) &&
           in[1]->shape() == joined(in[1]->rank() == 2 ? Shape() : batch, {depth, columns});
  }

  bool slides(const op::Sliding& sliding) const {
    const size_t count = sliding.before.size();
    return !in.empty() && in[0]->rank() == node.rank() && node.rank() == count + 2 &&
           in[0]->dim(0) == node.dim(0) && sliding.strides.size() == count &&
           sliding.dilations.size() == count;
  }

  bool operator()(const op::QuantisedConv& quantised) const { return (*this)(quantised.conv); }
  bool operator()(const op::Conv& conv) const {
    return slides(conv.sliding) && has_types_of_product() && in[1]->rank() == node.rank() &&
           in[1]->dim(-1) == node.dim(-1);
  }
  bool operator()(const op::WinogradConv& winograd) const {
    return slides(winograd.conv.sliding) && has_types_of_product() && node.rank() == 4 &&
           in[1]->shape() ==
               Shape{3, 3, floor_div(in[0]->dim(-1), winograd.conv.groups), node.dim(-1)};
  }

  bool operator()(const op::Pool& pool) const {
    return slides(pool.sliding) && in.size() == 1 && in[0]->dim(-1) == node.dim(-1) &&
           keeps_or_widens_dtype() && pool.taps.size() == pool.sliding.before.size() &&
           (pool.reducer == Reducer::Sum || pool.reducer == Reducer::Max);
  }

  bool operator()(const op::Softmax& softmax) const { return normalises(softmax.axes); }
  bool operator()(const op::Norm& norm) const { return normalises(norm.axes); }

  bool operator()(const op::Statistics&) const {
    return in.size() == 1 && in[0]->rank() == 4 &&
           node.type == Type{DType::F32, {2, in[0]->dim(0), in[0]->dim(2) * in[0]->dim(3)}};
  }

  bool operator()(const op::BlockMask& mask) const {
    if (in.empty() || in[0]->rank() != 4) return false;
    const bool has_offsets = in.back()->type == Type{DType::I64, {in[0]->dim(0) + 1}};
    if (in.size() != count_terms(mask.score_mod) + has_offsets ||
        !terms_are({DType::F32, in[0]->shape()}))
      return false;
    const auto blocks = [&](int axis) { return ceil_div(in[0]->dim(axis), op::BlockMask::kBlock); };
    return node.type == Type{DType::U8, {in[0]->dim(0), in[0]->dim(1), blocks(2), blocks(3)}};
  }

  bool operator()(const op::Attention& attention) const {
    const bool has_mask = !in.empty() && in.back()->is<op::BlockMask>();
    if (node.is_packed_attention())
      return attends_packed(count_terms(attention.score_mod), in.size() - has_mask);
    if (in.size() != 3 + count_terms(attention.score_mod) + has_mask || node.rank() != 4 ||
        in[1]->rank() != 4)
      return false;
    const DType dtype = node.dtype();
    const Dim batch = node.dim(0), queries = node.dim(1), heads = node.dim(2);
    const Dim groups = in[1]->dim(1), keys = in[1]->dim(2), depth = in[1]->dim(3);
    return is_float(dtype) && in[0]->type == Type{dtype, {batch, heads, queries, depth}} &&
           in[1]->type == Type{dtype, {batch, groups, keys, depth}} &&
           in[2]->type == Type{dtype, {batch, groups, keys, node.dim(3)}} &&
           terms_are({widened(dtype), {batch, heads, queries, keys}});
  }

  /// `operands` leaves out any block mask.
  bool attends_packed(int terms, size_t operands) const {
    const bool has_tiles = operands > 0 && in[operands - 1]->is<op::TileList>();
    if (terms == 0 || operands != 4 + terms + has_tiles || in[1]->rank() != 3 || in[3]->rank() != 4)
      return false;
    const DType dtype = node.dtype();
    const Dim tokens = node.dim(0), heads = node.dim(1), groups = in[1]->dim(1);
    const Dim depth = in[1]->dim(2), batch = in[3]->dim(0), length = in[3]->dim(2);
    return is_float(dtype) && in[0]->type == Type{dtype, {tokens, heads, depth}} &&
           in[1]->type == Type{dtype, {tokens, groups, depth}} &&
           in[2]->type == Type{dtype, {tokens, groups, node.dim(2)}} &&
           terms_are({widened(dtype), {batch, heads, length, length}}) &&
           offsets_of(&node)->type == Type{DType::I64, {batch + 1}};
  }

  bool operator()(const op::PagedAttention& paged) const {
    const size_t first_table = 3 + count_terms(paged.attention.score_mod);
    if (in.size() != first_table + op::PagedAttention::kTableCount || node.rank() != 4 ||
        in[1]->rank() != 4 || in.back()->rank() != 2 || (first_table > 3 && in[3]->rank() != 4))
      return false;
    const DType dtype = node.dtype();
    const Dim tokens = node.dim(0), heads = node.dim(2), runs = in.back()->dim(0);
    const Type of_tokens{DType::I32, {tokens}};
    const std::vector<Type> tables = {
        of_tokens, of_tokens, of_tokens, {DType::I32, {runs, 2}}, {DType::I32, in.back()->shape()}};
    return is_float(dtype) && node.dim(1) == 1 && paged.longest_run > 0 &&
           in[0]->type == Type{dtype, {tokens, heads, 1, in[1]->dim(3)}} &&
           in[1]->dtype() == dtype &&
           in[2]->type == Type{dtype, joined(sublist(in[1]->shape(), 0, 3), {node.dim(3)})} &&
           (first_table == 3 || terms_are({widened(dtype), {tokens, heads, 1, in[3]->dim(3)}})) &&
           std::ranges::equal(sublist(in, first_table, in.size()), tables, {}, &Node::type);
  }

  bool terms_are(const Type& type) const {
    return std::ranges::all_of(terms_of(&node), [&](Value term) { return term->type == type; });
  }
};

}  // namespace

bool is_well_formed(const Node& node) {
  if (!node.type.layout.empty() && !node.is<op::LaidOut>()) return false;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!node.inputs[i]->type.layout.empty() && !(node.is_product() && i == 1)) return false;
  }
  return std::visit(OperatorRules{node}, node.op);
}

void verify(const Graph& graph) {
  const auto precedes = [&](Value value, size_t position) {
    return value->id < position && graph.nodes()[value->id] == value;
  };
  for (const Value node : graph.nodes()) {
    const auto is_earlier = [&](Value operand) { return precedes(operand, node->id); };
    ensure(std::ranges::all_of(node->inputs, is_earlier), "an operand is not an earlier node");
    if (is_well_formed(*node)) continue;
    std::string lines;
    for (const Value value : joined(node->inputs, {node})) lines += "\n  " + to_text(*value);
    internal_error(
        fmt::format("{} became an ill-formed {}:{}", graph.origin_of(node), node->name(), lines));
  }
  for (const Value output : graph.outputs) {
    ensure(precedes(output, graph.size()), "an output is not in the graph");
  }
}

}  // namespace kiln
