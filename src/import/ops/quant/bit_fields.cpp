// Pack and Unpack, and the handling of bit fields that the quantised operators share.

#include "import/ops/quant/bit_fields.h"

#include <bit>
#include <numeric>

#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// Groups of `size` digits, each group stored as one number of `bits` bits.
struct DigitGroups {
  explicit DigitGroups(NodeContext& n) {
    constexpr int64_t kByteValues = 256;
    if (const auto width = n.find<int64_t>("bits")) {
      if (n.find<int64_t>("radix") || n.find<int64_t>("group_size"))
        reject("'bits' excludes 'radix' and 'group_size'");
      if (*width < 1 || *width > 8) reject("'bits' must be from 1 to 8, found {}", *width);
      radix = int64_t{1} << *width;
    } else {
      radix = n.get<int64_t>("radix");
      size = n.positive("group_size");
      if (radix < 2 || radix > kByteValues)
        reject("'radix' must be from 2 to 256, found {}", radix);
    }
    int64_t values = 1;
    for (int64_t digit = 0; digit < size; ++digit) {
      if (values > INT64_MAX / radix) reject("a group of {} digits does not fit int64", size);
      weights.push_back(values);
      values *= radix;
    }
    bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(values - 1)));
  }

  Value weights_of_digits(Builder& b) const {
    return b.constant(Tensor::of(DType::I64, {size}, weights));
  }

  int64_t radix = 0, size = 1;
  int bits = 0;
  Extents weights;
};

Shape with_last_axes(Value x, const Shape& last) {
  return joined(sublist(x->shape(), 0, x->rank() - 1), last);
}

int word_bits_of(DType dtype) {
  if (dtype != DType::U8 && dtype != DType::U32)
    reject("packed words must be uint8 or uint32, found {}", dtype);
  return bits_of(dtype);
}

Value pack_digits(NodeContext& n) {
  if (n[0]->dtype() != DType::U8) reject("the codes must be uint8, found {}", n[0]->dtype());
  const DigitGroups groups(n);
  const DType word = n.dtype("output_type", DType::U8);
  const int last = n[0]->rank() - 1, axis = to_axis(n.integer("axis", -1), last + 1);
  const Formula digits = n[0].move_axis(axis, last).as(DType::I64);
  const Dim count = ceil_div(digits->dim(last), groups.size);
  const Formula grouped = n(n.pad(digits, last, count * groups.size, 0))
                              .reshape(with_last_axes(digits, {count, groups.size}));
  const Formula numbers = (grouped * groups.weights_of_digits(n)).sum({last + 1});
  const int word_bits = word_bits_of(word);
  return regrouped(n, numbers, groups.bits, word_bits, ceil_div(count * groups.bits, word_bits))
      .as(word)
      .move_axis(last, axis);
}

Value unpack_digits(NodeContext& n) {
  const DigitGroups groups(n);
  const int last = n[0]->rank() - 1, axis = to_axis(n.integer("axis", -1), last + 1),
            word_bits = word_bits_of(n[0]->dtype());
  const Dim length = n.count(1), count = ceil_div(length, groups.size);
  n.require(Check::AtMost, n[0]->dim(axis), ceil_div(count * groups.bits, word_bits),
            "there must be no more words than 'count' codes need");
  n.require(Check::AtMost, count * groups.bits, n[0]->dim(axis) * word_bits,
            "the bits of 'count' codes must fit the words");
  const Formula numbers =
      regrouped(n, n[0].move_axis(axis, last), word_bits, groups.bits, count).as(DType::I64);
  return (numbers.unsqueeze({last + 1}) / groups.weights_of_digits(n) % groups.radix)
      .reshape(with_last_axes(numbers, {count * groups.size}))
      .slice(last, 0, length)
      .as(DType::U8)
      .move_axis(last, axis);
}

const Registration kBitFieldsOperators([](Domains& to) {
  to.standard.add("Pack", 29, pack_digits);
  to.standard.add("Unpack", 29, unpack_digits);
});

}  // namespace

Formula arranged(NodeContext& n, const Formula& x, const Shape& shape, std::string_view rule) {
  n.require(Check::Equal, product(shape), x->type.count(), rule);
  return x.reshape(shape);
}

Formula unpacked(NodeContext& n, const Formula& bytes, int bits, bool is_highest_first) {
  if (bytes->dtype() != DType::U8) reject("packed values must be uint8, found {}", bytes->dtype());
  const Formula place = n.along({8 / bits}, 0).as(DType::I32) * bits;
  Shape shape = bytes->shape();
  shape.back() = shape.back() * (8 / bits);
  return bytes.as(DType::I32)
      .unsqueeze({bytes->rank()})
      .zip(ScalarOp::ShiftRight, is_highest_first ? 8 - bits - place : place)
      .zip(ScalarOp::BitAnd, (1 << bits) - 1)
      .reshape(shape);
}

Formula regrouped(NodeContext& n, const Formula& fields, int from, int to, const Dim& count) {
  using enum ScalarOp;
  const DType dtype = std::max(from, to) > bits_of(DType::U32) ? DType::U64 : DType::U32;
  // Both widths are whole numbers of pieces of this many bits.
  const int unit = std::gcd(from, to), last = fields->rank() - 1;
  Formula pieces = fields.as(dtype);
  if (from > unit) {
    pieces = pieces.unsqueeze({last + 1})
                 .zip(ShiftRight, n.along({from / unit}, 0).as(dtype) * unit)
                 .zip(BitAnd, (int64_t{1} << unit) - 1)
                 .reshape(with_last_axes(fields, {fields->dim(last) * (from / unit)}));
  }
  const Dim needed = count * (to / unit);
  pieces = n(n.pad(pieces, last, maximum(needed, pieces->dim(last)), 0))
               .slice(last, 0, needed)
               .reshape(with_last_axes(fields, {count, to / unit}));
  Formula whole = pieces.at(last + 1, 0);
  for (int i = 1; i < to / unit; ++i)
    whole = whole.zip(BitOr, pieces.at(last + 1, i).zip(ShiftLeft, i * unit));
  return whole;
}

Formula from_cutlass_layout(NodeContext& n, const Formula& bytes, int bits, int64_t columns,
                            int64_t depth, bool interleaves_columns) {
  // Columns take turns by tiles of 64 terms. A run of 128 bits has a word for each of the 4 threads
  // of a quad, which holds 2 neighbouring terms of each 8: first the even ones, and then the odd.
  constexpr int64_t kTile = 64, kThreads = 4;
  const int64_t run = 128 / bits, tile = interleaves_columns ? kTile : run,
                turns = interleaves_columns ? 16 / bits : 1;
  if (depth % tile != 0 || columns % turns != 0)
    reject("prepacked weights must come in tiles of {} by {}, found {} by {}", tile, turns, depth,
           columns);
  const Dim matrices = product(sublist(bytes->shape(), 0, bytes->rank() - 1));
  return unpacked(n, bytes, bits)
      .reshape(
          {matrices * (columns / turns), depth / tile, turns, tile / run, kThreads, 2, run / 8})
      .transpose({0, 2, 1, 3, 6, 4, 5})
      .reshape(with_last_axes(bytes, {columns, depth}));
}

}  // namespace kiln
