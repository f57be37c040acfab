// DequantizePacked, which reads the block formats of GGUF files.

#include <cmath>

#include "import/ops/quant/bit_fields.h"
#include "import/registry.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// Reads parts of all the blocks of a tensor at once. Each part is [blocks, elements], in float32.
class GgufBlocks {
 public:
  GgufBlocks(NodeContext& n, const Formula& bytes) : n_(n), bytes_(bytes) {}

  Formula half(int at) const { return number(at, DType::U16, DType::F16); }
  Formula single(int at) const { return number(at, DType::U32, DType::F32); }
  Formula bytes(int at, int count) const { return bytes_.slice(1, at, count).as(DType::F32); }
  Formula signed_bytes(int at, int count) const {
    return n_(n_.bitcast(bytes_.slice(1, at, count), DType::I8)).as(DType::F32);
  }

  /// The fields of `count` bytes. In each `group` of bytes, the lowest fields of all come first.
  Formula fields(int at, int count, int bits, int group) const {
    const Dim blocks = bytes_->dim(0);
    return unpacked(n_, bytes_.slice(1, at, count), bits)
        .reshape({blocks, count / group, group, 8 / bits})
        .transpose({0, 1, 3, 2})
        .reshape({blocks, count * 8 / bits})
        .as(DType::F32);
  }

  /// Digits of base 3, of which a byte holds several as a fraction of 256.
  Formula trits(int at, int count, int digits) const {
    const Formula place = n_.along({digits, 1}, 0),
                  byte = bytes_.slice(1, at, count).as(DType::I64).unsqueeze({1});
    return (byte * place.like(3).zip(Pow, place) % 256 * 3 / 256)
        .reshape({bytes_->dim(0), count * digits})
        .as(DType::F32);
  }

  Formula join(const Values& parts) const { return n_(n_.concat(parts, 1)); }

  Formula look_up(const std::vector<double>& table, const Formula& codes) const {
    const Value levels = n_.constant(Tensor::of(DType::F32, {std::ssize(table)}, table));
    return n_(n_.take(levels, 0, codes.as(DType::I32)));
  }

  /// Each element of a part, for each of its share of `count` elements.
  Formula spread(const Formula& part, int count) const {
    const Dim blocks = part->dim(0), own = part->dim(1);
    return part.unsqueeze({2})
        .broadcast({blocks, own, floor_div(count, own)})
        .reshape({blocks, count});
  }

 private:
  Formula number(int at, DType word, DType dtype) const {
    const Formula bits = regrouped(n_, bytes_.slice(1, at, size_of(word)), 8, bits_of(word), 1);
    return n_(n_.bitcast(bits.as(word), dtype)).as(DType::F32);
  }

  NodeContext& n_;
  Formula bytes_;
};

constexpr int kSuperBlock = 256;

Formula non_linear_levels(const GgufBlocks& b, const Formula& codes) {
  return b.look_up({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
                   codes);
}

/// Twice the FP4 numbers.
Formula doubled_fp4(const GgufBlocks& b, const Formula& codes) {
  return b.look_up({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, codes);
}

Formula five_bits(const GgufBlocks& b, int at) {
  return b.fields(at + 4, 16, 4, 16) + b.fields(at, 4, 1, 1) * 16;
}

/// Q4_K and Q5_K have eight scales and eight minima of 6 bits, in 12 bytes.
Formula with_six_bit_scales(const GgufBlocks& b, const Formula& values) {
  const auto six_bits = [&](int which) {
    const Formula whole = b.bytes(4 + 4 * which, 4),
                  low = b.fields(12, 4, 4, 4).slice(1, 4 * which, 4);
    return b.spread(b.half(2 * which) * b.join({whole % 64, low + (whole / 64).map(Floor) * 16}),
                    kSuperBlock);
  };
  return six_bits(0) * values - six_bits(1);
}

Formula q2_k(const GgufBlocks& b) {
  const Formula nibbles = b.fields(0, 16, 4, 16);
  return b.spread(b.half(80) * nibbles.slice(1, 0, 16), kSuperBlock) * b.fields(16, 64, 2, 32) -
         b.spread(b.half(82) * nibbles.slice(1, 16, 16), kSuperBlock);
}

Formula q3_k(const GgufBlocks& b) {
  const Formula scales = b.fields(96, 8, 4, 8) + b.fields(104, 4, 2, 4) * 16 - 32;
  return b.spread(b.half(108) * scales, kSuperBlock) *
         (b.fields(32, 64, 2, 32) + b.fields(0, 32, 1, 32) * 4 - 4);
}

Formula q6_k(const GgufBlocks& b) {
  return b.spread(b.half(208) * b.signed_bytes(192, 16), kSuperBlock) *
         (b.fields(0, 128, 4, 64) + b.fields(128, 64, 2, 32) * 16 - 32);
}

Formula iq4_xs(const GgufBlocks& b) {
  const Formula scales = b.fields(4, 4, 4, 1) + b.fields(2, 2, 2, 1) * 16 - 32;
  return b.spread(b.half(0) * scales, kSuperBlock) * non_linear_levels(b, b.fields(8, 128, 4, 16));
}

Formula mxfp4(const GgufBlocks& b) {
  std::vector<double> halved_scales(256);
  for (int code = 0; code < 256; ++code) halved_scales[code] = std::ldexp(1, code - 128);
  return b.look_up(halved_scales, b.bytes(0, 1)) * doubled_fp4(b, b.fields(1, 16, 4, 16));
}

Formula nvfp4(const GgufBlocks& b) {
  // A scale is an E4M3 number whose sign is ignored. The code of NaN stands for zero.
  std::vector<double> halved_scales(256);
  for (int code = 0; code < 256; ++code) {
    const int exponent = code / 8 % 16, mantissa = code % 8 + (exponent > 0 ? 8 : 0);
    halved_scales[code] = code == 127 ? 0 : std::ldexp(mantissa, std::max(exponent, 1) - 11);
  }
  return b.spread(b.look_up(halved_scales, b.bytes(0, 4)), 64) *
         doubled_fp4(b, b.fields(4, 32, 4, 8));
}

struct GgufFormat {
  int elements, bytes;  ///< Of a block.
  Formula (*decode)(const GgufBlocks&);
};

const std::map<std::string, GgufFormat>& gguf_formats() {
  using Blocks = const GgufBlocks&;
  // clang-format off
  static const std::map<std::string, GgufFormat> formats = {
      {"gguf:q1_0", {128, 18, [](Blocks b) { return b.half(0) * (b.fields(2, 16, 1, 1) * 2 - 1); }}},
      {"gguf:q2_0", {64, 18, [](Blocks b) { return b.half(0) * (b.fields(2, 16, 2, 1) - 1); }}},
      {"gguf:q4_0", {32, 18, [](Blocks b) { return b.half(0) * (b.fields(2, 16, 4, 16) - 8); }}},
      {"gguf:q4_1", {32, 20, [](Blocks b) { return b.half(0) * b.fields(4, 16, 4, 16) + b.half(2); }}},
      {"gguf:q5_0", {32, 22, [](Blocks b) { return b.half(0) * (five_bits(b, 2) - 16); }}},
      {"gguf:q5_1", {32, 24, [](Blocks b) { return b.half(0) * five_bits(b, 4) + b.half(2); }}},
      {"gguf:q8_0", {32, 34, [](Blocks b) { return b.half(0) * b.signed_bytes(2, 32); }}},
      {"gguf:q8_1", {32, 36, [](Blocks b) { return b.half(0) * b.signed_bytes(4, 32); }}},
      {"gguf:q2_k", {256, 84, q2_k}},
      {"gguf:q3_k", {256, 110, q3_k}},
      {"gguf:q4_k", {256, 144, [](Blocks b) { return with_six_bit_scales(b, b.fields(16, 128, 4, 32)); }}},
      {"gguf:q5_k", {256, 176, [](Blocks b) { return with_six_bit_scales(b, b.fields(48, 128, 4, 32) + b.fields(16, 32, 1, 32) * 16); }}},
      {"gguf:q6_k", {256, 210, q6_k}},
      {"gguf:q8_k", {256, 292, [](Blocks b) { return b.single(0) * b.signed_bytes(4, 256); }}},
      {"gguf:iq4_nl", {32, 18, [](Blocks b) { return b.half(0) * non_linear_levels(b, b.fields(2, 16, 4, 16)); }}},
      {"gguf:iq4_xs", {256, 136, iq4_xs}},
      {"gguf:tq1_0", {256, 54, [](Blocks b) { return b.half(52) * (b.join({b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)}) - 1); }}},
      {"gguf:tq2_0", {256, 66, [](Blocks b) { return b.half(64) * (b.fields(0, 64, 2, 32) - 1); }}},
      {"gguf:mxfp4", {32, 17, mxfp4}},
      {"gguf:nvfp4", {64, 36, nvfp4}}};
  // clang-format on
  return formats;
}

Value dequantise_packed(NodeContext& n) {
  const auto name = n.get<std::string>("format");
  if (!gguf_formats().contains(name)) reject("the format '{}' is not supported", name);
  const GgufFormat& format = gguf_formats().at(name);
  const auto shape = n.get<Extents>("shape");
  if (shape.empty() || std::ranges::min(shape) < 0 || shape.back() % format.elements != 0)
    reject("'shape' must end in a multiple of {}, found {}", format.elements, bracketed(shape));
  check_size(DType::F32, shape);
  if (n[0]->dtype() != DType::U8) reject("the blocks must be uint8, found {}", n[0]->dtype());
  const Formula bytes =
      arranged(n, n(n.input(0, 1)), {count_of(shape) / format.elements, format.bytes},
               "there must be a block for each part of 'shape'");
  return format.decode({n, bytes}).reshape(to_shape(shape)).as(n.dtype("output_dtype", DType::F32));
}

const Registration kDequantizePackedOperators([](Domains& to) {
  to.standard.add("DequantizePacked", 29, dequantise_packed);
  to.standard.limit("DequantizePacked",
                    "Weights are dequantised at load. The formats with codebooks, `iq1`, `iq2` and "
                    "`iq3`, are refused");
});

}  // namespace
}  // namespace kiln
