#include "emulator/warp_instructions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "emulator/fake_device.h"
#include "support/narrow_float.h"

namespace {

std::shared_ptr<void> shared_memory;

template <class Operands>
const Operands& of_lane(void* const* lanes, int lane) {
  return *static_cast<const Operands*>(lanes[lane]);
}

double from_e4m3(uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  const double size =
      std::ldexp(exponent == 0 ? fraction : 8 + fraction, std::max(exponent, 1) - 10);
  return bits & 128 ? -size : size;
}

/// The one, two or four numbers of a register.
std::array<double, 4> unpack(MatrixProduct::Type type, unsigned word) {
  if (type >= MatrixProduct::E4m3) {
    std::array<double, 4> numbers{};
    std::ranges::transform(std::bit_cast<std::array<uint8_t, 4>>(word), numbers.begin(),
                           [&](uint8_t x) -> double {
                             if (type == MatrixProduct::E4m3) return from_e4m3(x);
                             return type == MatrixProduct::I8 ? static_cast<int8_t>(x) : x;
                           });
    return numbers;
  }
  if (type == MatrixProduct::Tf32) return {std::bit_cast<float>(word & ~0x1fffU), 0};
  if (type == MatrixProduct::BFloat)
    return {std::bit_cast<float>(word << 16), std::bit_cast<float>(word & ~0xffffU)};
  const auto halves = std::bit_cast<std::array<kiln::Float16, 2>>(word);
  return {static_cast<double>(halves[0]), static_cast<double>(halves[1])};
}

}  // namespace

void emulate_matrix_load(void* const* lanes) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::array<std::array<uint16_t, 8>, 8> rows{};
    for (int row = 0; row < 8; ++row)
      std::memcpy(rows[row].data(), of_lane<MatrixLoad>(lanes, 8 * matrix + row).row, 16);
    for (int lane = 0; lane < 32; ++lane) {
      const auto& load = of_lane<MatrixLoad>(lanes, lane);
      const auto element = [&](int i) -> unsigned {
        return load.transposes ? rows[i][lane / 4] : rows[lane / 4][i];
      };
      load.to[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

// Lane 4g + t holds words t and t + 4 of rows g and g + 8 of a, and of column g of b.
void emulate_matrix_product(void* const* lanes) {
  using Line = std::array<std::array<double, 4>, 8>;
  std::array<Line, 16> rows{};
  std::array<Line, 8> columns{};
  for (int lane = 0; lane < 32; ++lane) {
    const auto& x = of_lane<MatrixProduct>(lanes, lane);
    for (int i = 0; i < 4; ++i)
      rows[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = unpack(x.type, x.a[i]);
    const auto type_of_b = x.type == MatrixProduct::U8 ? MatrixProduct::I8 : x.type;
    columns[lane / 4][lane % 4] = unpack(type_of_b, x.b0);
    columns[lane / 4][lane % 4 + 4] = unpack(type_of_b, x.b1);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const Line &row = rows[lane / 4 + i / 2 * 8], &column = columns[lane % 4 * 2 + i % 2];
      double sum = 0;
      for (int word = 0; word < 8; ++word) {
        for (int e = 0; e < 4; ++e) sum += row[word][e] * column[word][e];
      }
      const auto& x = of_lane<MatrixProduct>(lanes, lane);
      if (x.type >= MatrixProduct::I8) {
        static_cast<unsigned*>(x.d)[i] += static_cast<int>(sum);
      } else {
        static_cast<float*>(x.d)[i] += static_cast<float>(sum);
      }
    }
  }
}

void set_dynamic_shared_bytes(int bytes) { shared_memory = kiln::cuda::allocate_exactly(bytes); }
void* dynamic_shared_memory() { return shared_memory.get(); }
