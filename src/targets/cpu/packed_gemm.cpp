// Products whose weights go from their packed words straight into registers, as decoding needs.

#include "targets/cpu/gemm.h"
#include "targets/cpu/memory.h"

namespace kiln::cpu {

bool stays_packed(const Products& p) {
  const bool has_few_rows = p.rows <= VectorKernels::kTileRows && !p.batch_invariant;
  return p.fields && (p.quantises_left || has_few_rows);
}

void multiply_packed_block(const Products& p, int64_t item, Range rows, Range panels,
                           const Destination& destination, const TaskFrame& frame) {
  thread_local Scratch row_room, left_room, bytes_room, scales_room;
  const VectorKernels& kernels = vector_kernels();
  const Fields& fields = *p.fields;
  const int64_t block = fields.words * fields.per_word(), pitch = fields.blocks * block;
  const auto read_row = [&](int64_t row, float* to) {
    const FloatRows own =
        p.left(item, {row, row + 1}, {0, p.depth}, row_room.room_for<float>(p.depth));
    std::fill(std::copy_n(own.data, p.depth, to), to + pitch, 0.F);
  };
  PackedProduct product{fields, rows.size()};
  if (p.quantises_left) {
    auto* const floats = left_room.room_for<float>(pitch);
    auto* const bytes = bytes_room.room_for<int8_t>(rows.size() * pitch);
    auto* const scales = scales_room.room_for<BlockScale>(rows.size() * fields.blocks);
    for (int64_t i = 0; i < rows.size(); ++i) {
      read_row(rows.first + i, floats);
      kernels.quantise_blocks(floats, fields.blocks, block, bytes + i * pitch,
                              scales + i * fields.blocks);
    }
    product.a = bytes;
    product.scales = scales;
  } else {
    auto* const floats = left_room.room_for<float>(rows.size() * pitch);
    for (int64_t i = 0; i < rows.size(); ++i) read_row(rows.first + i, floats + i * pitch);
    product.a = floats;
  }

  const Matrix right = p.right(item);
  const auto [top, margin] = p.corner_of(item, rows);
  for (int64_t panel = panels.first; panel < panels.last; ++panel) {
    const Range columns = columns_of(panel, p.columns);
    product.columns = columns.size();
    product.b = reinterpret_cast<const uint32_t*>(
        packed_part(right, fields.rows(), {0, 0}, columns).data());
    product.sink = destination.sink.from(top, margin + columns.first);
    kernels.multiply_packed(product);
  }
  EpilogueRunner(destination, frame)({top, top + rows.size()},
                                     {margin + columns_of(panels.first, p.columns).first,
                                      margin + columns_of(panels.last - 1, p.columns).last});
}

}  // namespace kiln::cpu
