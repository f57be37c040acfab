#pragma once

#include "targets/cuda/codegen/gpu.h"

namespace kiln::cuda {

/// Stores the shared parts of attention's terms in fragment order: learned and relative position
/// biases, the indices of gathered ones, and a padding mask that meets another mask.
///
/// A thread holds the scores of keys 2t and 2t + 1 out of every 8. In fragment order, its 8 keys
/// out of every 32 lie side by side and rows are padded to a multiple of 32, so one wide load
/// fetches them whatever the number of keys. Nothing, if no term varies by query.
std::optional<Graph> lay_out_biases(const Graph& graph, const Gpu& gpu);

}  // namespace kiln::cuda
