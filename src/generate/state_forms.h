#pragma once

#include "generate/decoder.h"

namespace kiln::generate {

/// How one of a decoder's states follows from the one before. That decides whether a step can take
/// it through many tokens at once.
struct StateForm {
  enum Kind : uint8_t {
    /// The last few values of `node`, as a causal convolution keeps them: each token drops the
    /// first entry along `axis`, and appends its own.
    Window,
    /// The state of `node`, which is an op::LinearAttention, and nothing else reads it.
    LinearAttention,
    /// Any other function, such as a state space model's. `node` is the next state, and a step
    /// takes one token of each sequence.
    Recurrence,
  };

  Kind kind;
  Value input, node;
  int axis = 0;
};

/// For each of the decoder's states. No Window's node depends on that Window's own input.
std::vector<StateForm> find_state_forms(const Decoder& decoder);

}  // namespace kiln::generate
