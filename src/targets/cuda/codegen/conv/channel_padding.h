#pragma once

#include "ir/builder.h"

namespace kiln::cuda {

/// Gives a convolution more filters where its own make no whole vectors, and keeps the spare
/// channels through the work that follows, up to the next convolution. That then reads its image in
/// place. Nothing, if no convolution gains.
std::optional<Graph> pad_channels(const Graph& graph, Builder::Options options);

}  // namespace kiln::cuda
