#pragma once

#include "ir/graph.h"
#include "targets/cuda/codegen/gpu.h"

namespace kiln::cuda {

/// The queries in a tile of packed attention on wgmma. Larger tiles would stay mostly empty.
constexpr int kPackedTileRows = 128;

/// Gives each packed attention that a persistent kernel may run the TileList of its offsets. All
/// layers share one.
std::optional<Graph> add_tile_lists(const Graph& graph, const Gpu& gpu);

}  // namespace kiln::cuda
