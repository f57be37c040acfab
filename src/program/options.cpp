#include "program/options.h"

#include <array>

#include "support/text.h"

namespace kiln {
namespace {

// In the order of their enums. Double has no name: it is only for checking.
constexpr std::array<std::string_view, 3> kTargets = {"ref", "gpu", "cpu"};
constexpr std::array<std::string_view, 4> kPrecisions = {"fp32", "tf32", "fp16", "bf16"};
constexpr std::array<std::string_view, 2> kPaddedOutputs = {"exact", "zeros"};

}  // namespace

std::string_view name_of(Target target) { return kTargets.at(static_cast<size_t>(target)); }
std::string_view name_of(Precision precision) {
  return kPrecisions.at(static_cast<size_t>(precision));
}

std::string_view name_of(PaddedOutputs padded_outputs) {
  return kPaddedOutputs.at(static_cast<size_t>(padded_outputs));
}

Target target_named(std::string_view name) {
  return static_cast<Target>(position_of(name, kTargets, "target"));
}

Precision precision_named(std::string_view name) {
  return static_cast<Precision>(position_of(name, kPrecisions, "precision"));
}

PaddedOutputs padded_outputs_named(std::string_view name) {
  return static_cast<PaddedOutputs>(position_of(name, kPaddedOutputs, "value of padded_outputs"));
}

}  // namespace kiln
