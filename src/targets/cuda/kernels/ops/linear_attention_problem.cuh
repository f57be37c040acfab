// The operands of linear attention, as all its kernels see them.
//
// The Config has Number, CORRECTS, IS_PACKED, the sizes DEPTH and WIDTH of a state, QUERY_HEADS,
// KEY_HEADS, HEADS, OUTPUT_HEADS, and DECAYS, which is 1 or DEPTH. Output heads that share a state
// each keep a copy of it, and the first of them stores it.
#pragma once

#include <common/memory.cuh>

namespace linear_attention {

template <class C>
struct Problem {
  using Number = typename C::Number;
  static constexpr int OUTPUTS = C::OUTPUT_HEADS;

  const Number *queries, *keys, *values, *decay, *beta, *first_states;
  Number* result;
  i64 sequences, length;
  const int *offsets = nullptr, *slots = nullptr;  // Only if it IS_PACKED.

  // The first token of a sequence. That of the next is its end.
  DEVICE i64 start_of(i64 sequence) const {
    return C::IS_PACKED ? offsets[sequence] : sequence * length;
  }

  // The head that serves an output head, in an operand with so many for each token or sequence.
  DEVICE static i64 head_of(i64 item, int output, int heads) {
    return item * heads + output / (OUTPUTS / heads);
  }

  DEVICE const Number* first_state(i64 sequence, int output) const {
    const i64 slot = C::IS_PACKED ? slots[sequence] : sequence;
    return first_states + head_of(slot, output, C::HEADS) * C::DEPTH * C::WIDTH;
  }

  DEVICE static bool stores_state(int output) { return output % (OUTPUTS / C::HEADS) == 0; }

  DEVICE Number* last_state(i64 sequence, int output) const {
    return result + head_of(sequence, output, C::HEADS) * C::DEPTH * C::WIDTH;
  }

  DEVICE Number* output_of(i64 token, int output) const {
    return last_state(sequences, 0) + (token * OUTPUTS + output) * C::WIDTH;
  }
};

}  // namespace linear_attention
