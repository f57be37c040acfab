#pragma once

#include "import/node_context.h"

/// Integers of a few bits that are packed side by side. The lowest bits come first.
namespace kiln {

/// `x`, which may come flattened or not, but must have as many elements as `shape` by `rule`.
Formula arranged(NodeContext& n, const Formula& x, const Shape& shape, std::string_view rule);

/// The fields of each byte, as int32, side by side on the last axis. `bits` divides 8.
Formula unpacked(NodeContext& n, const Formula& bytes, int bits, bool is_highest_first = false);

/// Takes the last axis for a stream of unsigned fields of `from` bits, and gives its first `count`
/// fields of `to` bits, as uint32 or uint64. Zeros follow the stream's end.
Formula regrouped(NodeContext& n, const Formula& fields, int from, int to, const Dim& count);

/// The fields [..., columns, depth] of weights that ONNX Runtime has prepacked for CUTLASS's
/// mixed-type GEMM. The last axis of `bytes` holds a whole matrix. The layout for sm_80
/// `interleaves_columns`, and that for sm_90 does not.
Formula from_cutlass_layout(NodeContext& n, const Formula& bytes, int bits, int64_t columns,
                            int64_t depth, bool interleaves_columns);

}  // namespace kiln
