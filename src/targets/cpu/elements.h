#pragma once

#include "targets/cpu/vectors/kernels.h"

/// Conversions and scalar functions for every type, in vectors where there are any.
namespace kiln::cpu {

/// What a value is computed in: float32, float64, int64 or uint64. A bool is a float32.
DType held_as(DType stored);

/// Casts `count` elements, which lie these many elements apart and need no alignment.
using Converter = void (*)(const void* from, int64_t from_step, void* to, int64_t to_step,
                           int64_t count);

/// One of the two must be a type that values are held as.
Converter converter(DType from, DType to);

/// From float32, as ScalarOp::Saturate does.
Converter saturator(DType to);

/// On operands that are held as `held`.
GridFunction grid_function(ScalarOp function, DType held);

}  // namespace kiln::cpu
