// The formats of QMoE's weights. Integers and FP4 stay quantised, as the words that an
// op::GroupedMatMul takes.

#include "import/ops/contrib/quantised_experts.h"

#include "import/ops/quant/bit_fields.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln {
namespace {

class QuantisedProjection {
 public:
  QuantisedProjection(NodeContext& n, int number, int64_t depth)
      : n_(n),
        number_(number),
        given_(n(n.input(weights_input(number), 3))),
        experts_(n.fixed(given_->dim(0))),
        depth_(depth) {
    if (n.fixed(given_->type.count()) == 0 || depth == 0) reject("the experts must have weights");
  }

  GroupedWeights read() const {
    const std::string type = n_.choice("quant_type", {"int", "fp4", "nvfp4", "fp8"});
    return type == "int" ? integers() : type == "fp8" ? fp8() : fp4(type == "nvfp4");
  }

 private:
  static int weights_input(int number) { return 3 * number - 1; }
  int scales_input() const { return weights_input(number_) + 1; }
  int zero_points_input() const { return 10 + number_; }

  Formula global_scales() const {
    if (number_ == 3) reject("a third projection cannot have a global scale");
    return arranged(n_, n_[14 + number_], {experts_, 1, 1}, "each expert must have a global scale")
        .as(DType::F32);
  }

  int64_t columns_at(int bits) const {
    const Dim fields = given_->dim(1) * given_->dim(2) * 8;
    return n_.fixed(n_.divide_evenly(fields, depth_ * bits, "the weights must have whole rows"));
  }

  int bits_of_projection(int number) const {
    const int64_t bits = n_.integer(fmt::format("fc{}_expert_weight_bits", number),
                                    n_.integer("expert_weight_bits", 4));
    if (!contains(Extents{2, 3, 4, 8}, bits))
      reject("the weights must have 2, 3, 4 or 8 bits, found {}", bits);
    return static_cast<int>(bits);
  }

  /// Where the node does not say, it is up to the provider that the file was made for: CUDA's takes
  /// CUTLASS's layout, and the others plain rows. The first has K as the second axis, and not N.
  bool is_prepacked() const {
    const int64_t stated = n_.integer("weights_prepacked", -1);
    if (stated != -1) return stated != 0;
    const Dim hidden = n_[0]->dim(-1);
    const bool first_is_turned =
                   n_.input(weights_input(1), 3)->dim(2) * 8 != hidden * bits_of_projection(1),
               second_is_turned = n_.input(weights_input(2), 3)->dim(1) != hidden;
    if (first_is_turned || second_is_turned) return true;
    const bool are_square = n_[weights_input(1)]->dim(1) == hidden &&
                            n_[weights_input(2)]->dim(2) * 8 == hidden * bits_of_projection(2);
    if (are_square && n_[0]->dtype() != DType::F32)
      reject("square weights do not show their layout; set 'weights_prepacked' to 0 or 1");
    return false;
  }

  GroupedWeights integers() const {
    const int bits = bits_of_projection(number_);
    const int64_t columns = columns_at(bits), stated = n_.integer("block_size", 0);
    const Formula scales = n_[scales_input()].as(DType::F32);
    const int64_t blocks = scales->rank() == 3 ? n_.fixed(scales->dim(2)) : 1;
    if (blocks < 1 || depth_ % blocks != 0 ||
        (blocks > 1 && stated > 0 && blocks * stated != depth_))
      reject("{} scales do not divide a row of {} into blocks of 'block_size'", blocks, depth_);
    const Shape by_block = {experts_, columns, blocks};
    const std::string_view rule = "there must be a scale and a zero point for each block";
    Value zeros = nullptr;
    if (n_.has_input(zero_points_input())) {
      const Formula bytes = n_[zero_points_input()];
      const int64_t count = bytes->rank() == 3 ? blocks : columns * blocks;
      const Shape shape = {experts_ * columns * blocks / count, ceil_div(count * bits, 8)};
      zeros = regrouped(n_, arranged(n_, bytes, shape, rule), 8, bits, count).reshape(by_block);
    }
    if (given_->dtype() != DType::U8)
      reject("the weights must be uint8, found {}", given_->dtype());
    const Shape rows = {experts_, columns, depth_ * bits / 8};
    const bool is_turned = is_prepacked();
    if (is_turned && bits == 3) reject("weights of 3 bits cannot be prepacked");
    const Formula values =
        is_turned ? from_cutlass_layout(n_, given_.reshape({experts_, rows[1] * rows[2]}), bits,
                                        columns, depth_, true)
                  : regrouped(n_, n_(n_.conform(given_, rows, "a row must fill whole bytes")), 8,
                              bits, depth_);
    return packed(values, bits, arranged(n_, scales, by_block, rule), zeros,
                  !is_turned && bits >= 4 ? given_->as<op::Constant>() : nullptr);
  }

  /// Twice an FP4 number is an integer of at most 12, so 8 bits hold it exactly.
  GroupedWeights fp4(bool is_nvfp4) const {
    constexpr int kOffset = 128;
    const int64_t columns = columns_at(4), block = is_nvfp4 ? 16 : 32;
    n_.only("block_size", block);
    const bool has_rows = is_nvfp4 && n_.integer("weights_prepacked", -1) == 1;
    const Formula nibbles = unpacked(n_, given_, 4);
    const Formula codes = has_rows ? nibbles.reshape({experts_, columns, depth_})
                                   : n_(n_.conform(nibbles, {experts_, depth_, columns},
                                                   "FP4 weights must be packed along N"))
                                         .transpose({0, 2, 1});
    const Formula numbers = n_(n_.bitcast(codes.as(DType::U4), DType::F4E2M1)).wide();
    const Shape by_block = {experts_, columns,
                            n_.divide_evenly(depth_, block, "a row must have whole blocks")};
    if (!is_float(n_[scales_input()]->dtype()))
      reject("the scales must be floats, found {}", n_[scales_input()]->dtype());
    const Formula scales =
        arranged(n_, n_[scales_input()], by_block, "there must be a scale for each block");
    return packed((numbers * 2 + kOffset).as(DType::U32), 8,
                  scales.as(DType::F32) * global_scales() / 2, nullptr, nullptr);
  }

  GroupedWeights fp8() const {
    if (given_->dtype() != DType::F8E4M3FN)
      reject("the weights must be {}, found {}", DType::F8E4M3FN, given_->dtype());
    const int64_t block = n_.integer("block_size", 0);
    if (block <= 0) return dequantised(given_.wide() * global_scales());
    const Shape& shape = given_->shape();
    const Value scales = n_.conform(
        n_[scales_input()], {experts_, ceil_div(shape[1], block), ceil_div(shape[2], block)},
        "there must be a scale for each block");
    const Value spread = n_.gather(scales, {0, op::Gather::kIndexed, op::Gather::kIndexed},
                                   {n_.along(shape, 1) / block, n_.along(shape, 2) / block}, shape);
    return dequantised(given_.wide() * n_.cast(spread, DType::F32));
  }

  GroupedWeights dequantised(const Formula& weights) const {
    return GroupedWeights::of_floats(n_, weights.as(n_[0]->dtype()));
  }

  /// From unsigned `values` [E, N, K], with `scales` and `zeros` [E, N, blocks]. Without those, the
  /// zero point is the middle of the range. If given, `bytes` are the values as whole words
  /// already.
  GroupedWeights packed(const Formula& values, int bits, const Formula& scales, Value zeros,
                        const op::Constant* bytes) const {
    const int field = std::max(bits, 4), middle = 1 << (bits - 1);
    const int64_t columns = values->dim(1).offset(), blocks = scales->dim(2).offset(),
                  block = depth_ / blocks, per_word = 32 / field;
    const Formula zero = zeros ? n_(zeros).as(DType::F32) : scales.like(middle);
    if (block % per_word != 0) {
      const Formula centred = values.as(DType::F32).reshape({experts_, columns, blocks, block}) -
                              (zeros ? zero.unsqueeze({3}) : zero);
      return dequantised((centred * scales.unsqueeze({3})).reshape(values->shape()));
    }
    const Extents shape = {experts_, columns, blocks, block / per_word};
    const Value words =
        bytes ? n_.constant(Tensor::at(bytes->value.bytes().data(), kHost, DType::U32, shape,
                                       bytes->value.owner()))
              : regrouped(n_, values, field, 32, depth_ / per_word).reshape(to_shape(shape));
    const auto head = [&](Value x) { return n_.unsqueeze(n_.bitcast(x, DType::U32), {3}); };
    Values parts = {head(scales), words};
    if (zeros) parts.insert(parts.begin(), head(zero));
    return {{field, zeros ? std::nullopt : std::optional(middle)},
            n_.move_axis(n_.concat(parts, 3), 1, 3),
            experts_,
            columns,
            depth_};
  }

  NodeContext& n_;
  int number_;
  Formula given_;
  int64_t experts_, depth_;
};

}  // namespace

GroupedWeights quantised_experts(NodeContext& n, int projection, int64_t depth) {
  // A projection's width may be stated though the node lacks it, or though its format has no use
  // for one. Sums are always in float32, which any level of accuracy allows.
  for (const char* name :
       {"accuracy_level", "weights_prepacked", "expert_weight_bits", "fc1_expert_weight_bits",
        "fc2_expert_weight_bits", "fc3_expert_weight_bits"})
    n.ignore(name);
  return QuantisedProjection(n, projection, depth).read();
}

}  // namespace kiln
