#pragma once

#include "ir/graph.h"

namespace kiln {

/// One node to a line, and then the outputs:
///
///     %0 = input name="x" : float32[s0, 4]
///     %1 = reduce %0 by=sum axes=[1] : float32[s0, 1]
///     return %1
///
/// A large constant is shown as `value=...`, which parses back as zeros.
std::string to_text(const Graph& graph);
std::string to_text(const Node& node);
/// The name and the text of each.
std::vector<std::pair<std::string, std::string>> attributes_of(const Node& node);

/// Any word may name a value, and `#` starts a comment. The result is verified.
Graph parse_graph(std::string_view text);

}  // namespace kiln
