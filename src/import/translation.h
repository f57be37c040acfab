#pragma once

#include "import/importer.h"

namespace kiln {

/// One walk over the nodes of `work`, which appends their meaning to `graph`. What it teaches the
/// graph's symbols may give another walk a better result.
std::variant<Segment, Unknowns> walk_nodes(const onnx::Model& model, const Work& work,
                                           const Signature& signature, Translator::IsHost is_host,
                                           Graph graph);

}  // namespace kiln
