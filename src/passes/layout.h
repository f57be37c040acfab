#pragma once

#include "ir/builder.h"

namespace kiln {

/// Does the work that follows a convolution or a pooling with the channels last too, so that the
/// transposes between one and the next cancel.
Graph keep_channels_last(const Graph& graph, Builder::Options options);

}  // namespace kiln
