#pragma once

#include <nlohmann/json.hpp>

namespace kiln::cli {

using Json = nlohmann::ordered_json;

/// Names in a model need not be UTF-8. The text is ASCII.
inline std::string dump(const Json& json, int indent = 1) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

}  // namespace kiln::cli
