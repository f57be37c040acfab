#pragma once

#include "generate/state_forms.h"
#include "ir/formula.h"

namespace kiln::generate {

/// Where the sequences of a step lie among its tokens and in the pools of states. All are int32.
struct PackedSequences {
  Formula offsets;      ///< [kSequences + 1], as FlashAttention's cu_seqlens.
  Formula sequence_of;  ///< [kTokens]
  /// [kSequences]. A sequence's state is read from one slot and written to another, or to the same.
  /// Slot 0 holds zeros, and only sequences with no tokens write to it.
  Formula old_slots, new_slots;
};

/// The part of a step's graph that carries one state of the decoder, for all sequences. Its pool is
/// an input [kStateSlots, width], which is updated in place. Values of tokens have those as their
/// first axis.
class StatePool {
 public:
  /// Adds the input.
  StatePool(Builder& builder, const StateForm& form, const PackedSequences& sequences);

  /// The pool, after the step once the state has been carried.
  Value tensor() const { return pool_; }

  /// Of a Window. Returns the state before each token, and stores the last.
  Value slide(Value entries);

  /// Of a LinearAttention. Returns the rows of outputs of each token, and stores the last state.
  /// The operands are those before the state.
  Value attend(const Values& operands);

  /// Of a Recurrence, whose sequences have at most one token each.
  Value states_of_tokens() const;
  void replace(Value next_states);

  const StateForm form;

 private:
  /// Entry `number` of the window that comes before each of `tokens`.
  Formula window_entry(Value entries, const Formula& tokens, const Formula& sequences,
                       int64_t number) const;
  int64_t window_entries() const { return form.input->dim(form.axis).offset(); }
  void store(Value states);

  Builder& b_;
  PackedSequences sequences_;
  Value pool_;
  Value old_states_ = nullptr;  ///< [kSequences, width]
};

}  // namespace kiln::generate
