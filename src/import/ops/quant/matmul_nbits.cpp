// com.microsoft's MatMulNBits, MatMulBnb4 and GatherBlockQuantized, whose weights have a few bits
// each and a scale for each block.

#include <bit>

#include "import/ops/quant/bit_fields.h"
#include "import/registry.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln {
namespace {

/// Four-bit floats with a sign, and the quantiles of a normal distribution, as bitsandbytes has
/// them.
const std::vector<double> kFp4 = {0,    1.0 / 192,  2.0 / 3,  1,  1.0 / 3,  0.5,  1.0 / 6,  0.25,
                                  -0.0, -1.0 / 192, -2.0 / 3, -1, -1.0 / 3, -0.5, -1.0 / 6, -0.25};
const std::vector<double> kNf4 = {
    -1,          -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
    0.079580300, 0.16093020,  0.24611230,  0.33791524,  0.44070983,  0.56261700,  0.72295684,   1};

/// An attribute that counts elements, and so may be multiplied by another.
int64_t extent_of(NodeContext& n, std::string_view name, std::optional<int64_t> fallback = {}) {
  const int64_t extent = n.positive(name, fallback);
  if (extent > INT32_MAX) reject("'{}' is too large, at {}", name, extent);
  return extent;
}

int64_t block_size_of(NodeContext& n, std::optional<int64_t> fallback = {}) {
  const int64_t size = extent_of(n, "block_size", fallback);
  if (size < 16 || !std::has_single_bit(static_cast<uint64_t>(size)))
    reject("'block_size' must be a power of two, at least 16, found {}", size);
  return size;
}

int field_bits_of(NodeContext& n) {
  const int64_t bits = n.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) reject("'bits' must be 2, 4 or 8, found {}", bits);
  return static_cast<int>(bits);
}

/// The first input times `weights`, which take its type.
Formula times_weights(NodeContext& n, const Formula& weights, const op::MatMul& product = {}) {
  if (!is_float(n[0]->dtype())) reject("expected floating-point data, found {}", n[0]->dtype());
  const Value plain = n.matmul(n[0], weights.as(n[0]->dtype()));
  return n(plain->is<op::MatMul>() ? n.add(product, plain->inputs, plain->type) : plain);
}

Value matmul_nbits(NodeContext& n) {
  constexpr int64_t kInt8Level = 4;
  op::MatMul product;
  if (n.integer("accuracy_level", 0) == kInt8Level) product.input_bits = 8;
  const int bits = field_bits_of(n);
  const int64_t depth = extent_of(n, "K"), columns = extent_of(n, "N"), block = block_size_of(n),
                blocks = ceil_div(depth, block);
  const int64_t layout = n.integer("weight_prepacked", 0);
  if (layout < 0 || layout > 2) reject("'weight_prepacked' must be 0, 1 or 2, found {}", layout);
  const auto biased = [&](const Formula& y) {
    return n.has_input(5) ? y + n.conform(n[5], {columns}, "there must be a bias for each of N")
                          : y;
  };
  // Empty weights stand for a projection that is left out, such as an adapter that is not loaded.
  if (n[1]->type.count() == 0) {
    for (const int unused : {2, 3, 4}) n.optional_input(unused);
    const int last = to_axis(-1, n[0]->rank());
    return biased(
        n(n.splat({n[0]->dtype(), joined(sublist(n[0]->shape(), 0, last), {columns})}, 0)));
  }
  const Formula group =
      n.has_input(4)
          ? n(n.bounded(n.conform(n[4], {depth}, "'g_idx' must have a group for each of K"),
                        blocks - 1, "'g_idx' must name a block"))
          : n.along({depth}, 0) / block;
  const auto by_group = [&](const Formula& x, std::string_view rule) {
    return n(n.take(arranged(n, x, {columns, blocks}, rule).as(DType::F32), 1, group));
  };
  // Each column starts at a new byte.
  const auto fields = [&](int index, int64_t stored, int64_t used, std::string_view rule) {
    const Formula bytes = arranged(n, n[index], {columns, ceil_div(stored * bits, 8)}, rule);
    return unpacked(n, bytes, bits).slice(1, 0, used);
  };
  const std::string_view whole = "the weights must have N rows of whole blocks";
  const Formula values =
      (layout == 0 ? fields(1, blocks * block, depth, whole)
                   : from_cutlass_layout(n, arranged(n, n[1], {columns * depth * bits / 8}, whole),
                                         bits, columns, depth, layout == 1))
          .as(DType::F32);
  const std::string_view rule = "there must be a scale and a zero point for each block";
  const Formula zero =
      !n.has_input(3)
          ? values.like(1 << (bits - 1))
          : by_group(is_float(n[3]->dtype()) ? n[3] : fields(3, blocks, blocks, rule), rule);
  return biased(
      times_weights(n, ((values - zero) * by_group(n[2], rule)).transpose({1, 0}), product));
}

Value matmul_bnb4(NodeContext& n) {
  n.ignore("training_mode");
  const int64_t depth = extent_of(n, "K"), columns = extent_of(n, "N"), block = block_size_of(n),
                count = depth * columns, kind = n.get<int64_t>("quant_type");
  if (kind != 0 && kind != 1) reject("'quant_type' must be 0 or 1, found {}", kind);
  const Formula bytes = arranged(n, n[1], {ceil_div(count, 2)}, "there must be N times K weights");
  const Formula scales =
      arranged(n, n[2], {ceil_div(count, block)}, "there must be a scale for each block");
  const Value table = n.constant(Tensor::of(DType::F32, {16}, kind == 0 ? kFp4 : kNf4));
  const Formula weights = (n(n.take(table, 0, unpacked(n, bytes, 4, true).slice(0, 0, count))) *
                           n.take(scales.as(DType::F32), 0, n.along({count}, 0) / block))
                              .reshape({columns, depth});
  return times_weights(n, n.flag("transB", true) ? weights.transpose({1, 0}) : weights);
}

/// The table stays packed: only what is looked up is dequantised.
Value gather_blocks(NodeContext& n) {
  const Formula table = n[0];
  const bool is_packed = table->dtype() == DType::U8;
  const int rank = table->rank(), bits = field_bits_of(n),
            gathered = to_axis(n.integer("gather_axis", 0), rank),
            blocked = to_axis(n.integer("quantize_axis", 1), rank);
  const bool has_floats = is_float(table->dtype()) && is_tiny(table->dtype());
  if (!is_packed && !has_floats && table->dtype() != DType::I4 && table->dtype() != DType::U4)
    reject("the table must be int4, uint4, uint8 or small floats, found {}", table->dtype());
  if (has_floats && n.has_input(3)) reject("a table of floats takes no zero points");
  if (is_packed && (gathered != 0 || blocked != rank - 1 || rank < 2))
    reject("a uint8 table must be gathered on its first axis and quantised on its last");
  if (n.has_input(3) && n[3]->dtype() != table->dtype())
    reject("the zero points must be {}, found {}", table->dtype(), n[3]->dtype());

  const int per_element = is_packed ? 8 / bits : 1;
  const Dim length = table->dim(blocked) * per_element;
  const bool is_one_block = has_floats && n.find<int64_t>("block_size") == 0;
  const Dim block = is_one_block ? maximum(length, 1) : block_size_of(n, 128),
            blocks = ceil_div(length, block);
  // An index that is out of range gives zeros.
  const Formula given = n[1].as(DType::I64);
  if (!is_integer(n[1]->dtype())) reject("indices must be integers, found {}", n[1]->dtype());
  const Formula is_inside = (given < table->dim(gathered)) & (given >= -table->dim(gathered)),
                picked = is_inside.choose(given, 0);
  const Value block_of = n.along({length}, 0) / block;
  const auto look_up = [&](Value x, Value indices) {
    const Formula found = n(n.take(x, gathered, indices));
    return found->dtype() == DType::U8 ? unpacked(n, found, bits) : found;
  };
  const auto of_blocks = [&](int index, const Dim& stored) {
    Shape shape = table->shape();
    shape[blocked] = stored;
    const Value x = has_floats ? n.broadcast(n.input(index, rank), shape)
                               : n.conform(n[index], shape,
                                           "there must be a scale and a zero point for each block");
    if (blocked == gathered) return look_up(x, n.take(block_of, 0, picked)).as(DType::F32);
    const int axis = blocked < gathered ? blocked : blocked + n[1]->rank() - 1;
    return n(n.take(look_up(x, picked), axis, block_of)).as(DType::F32);
  };
  if (!is_float(n[2]->dtype())) reject("the scales must be floats, found {}", n[2]->dtype());
  const Formula values = look_up(table, picked).as(DType::F32);
  const Formula zero = n.has_input(3) ? of_blocks(3, ceil_div(blocks, per_element))
                                      : values.like(is_packed ? 1 << (bits - 1) : 0);
  return is_inside.placed(gathered, values->rank())
      .choose((values - zero) * of_blocks(2, blocks), 0)
      .as(n[2]->dtype());
}

const Registration kMatmulNbitsOperators([](Domains& to) {
  to.microsoft.add("MatMulNBits", 1, matmul_nbits);
  to.microsoft.limit("MatMulNBits",
                     "The weights stay packed on the CPU, and on a GPU in float16 or bfloat16. "
                     "A `g_idx`, some block sizes and sm_75's bfloat16 have them unpacked at load");
  to.microsoft.add("MatMulBnb4", 1, matmul_bnb4);
  to.microsoft.limit(
      "MatMulBnb4",
      "On every target, the weights are unpacked at load, and take the memory of floats");
  to.microsoft.add("GatherBlockQuantized", 1, gather_blocks);
});

}  // namespace
}  // namespace kiln
