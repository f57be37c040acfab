#pragma once

#include "ir/dim.h"

namespace kiln::generate {

/// The size symbols of a step's graph.
enum Size : uint8_t {
  kBatch,
  kFresh,  ///< The tokens of each row that the step reads.
  /// The tokens before those. No shape of the graph mentions it: it is counted on the device.
  kPast,
  kRoom,        ///< The most that the past may be. Attention visits this and the fresh tokens.
  kCapacity,    ///< Of the cache. At least that many.
  kCandidates,  ///< The likeliest tokens, among which one is drawn. Zero takes the best.
  kPenalised,   ///< How many of the first tokens of a row count as repetitions.
  kFirstOther,  ///< From here on, the open axes of the inputs that stay the same in every step.
};

inline Dim symbol(Size size) { return Dim::size(size); }

/// A size of the decoder's own graph in these symbols, given what each of its own means.
inline Dim respelled(const Dim& old, const std::vector<Dim>& meanings) {
  return old.substitute([&](const AtomPtr& atom) {
    return atom->kind == Atom::Size ? std::optional(meanings[atom->id]) : std::nullopt;
  });
}

}  // namespace kiln::generate
