#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace graphkiln {

/// What a model says about itself. What it does not state is empty.
struct Metadata {
  std::string producer_name, producer_version;
  std::string domain;
  std::int64_t model_version = 0;
  std::string description;
  std::string graph_name, graph_description;
  /// ONNX's metadata_props, where exporters put class names, sample rates and the like.
  std::map<std::string, std::string> properties;
};

}  // namespace graphkiln
