#pragma once

#include <gmock/gmock.h>

#include "ir/graph.h"
#include "support/error.h"
#include "support/files.h"
#include "targets/cuda/codegen/lower.h"

namespace kiln {

/// In tests/cases/models, or relative to that.
Path folder_of_case(const std::string& name);

/// The names of the folders in tests/cases/models.
std::vector<std::string> model_cases();
/// Those that are made of attention.
std::vector<std::string> transformer_cases();

/// As imported, with every open size symbolic.
Graph import_case(const std::string& name);

/// Optimised, with zeros at the padded positions of every output, and then packed.
Graph pack_case(const std::string& name, std::optional<DType> narrow = {});

/// Sizes that the case's first data set has.
Extents sizes_of_case(const std::string& name);

cuda::Blueprint lower_graph(const Graph& graph, std::optional<DType> narrow = {},
                            int capability = 90);

std::vector<std::string> step_names(const plan::Plan& plan);

template <class Error = InputError>
auto throws_with(const std::string& words) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(words));
}

}  // namespace kiln
