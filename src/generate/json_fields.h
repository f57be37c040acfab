#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "model/tensor.h"
#include "support/algorithm.h"
#include "support/error.h"

/// JSON as Python writes it, and typed fields of it.
namespace kiln::generate {

using Json = nlohmann::json;

/// Python's Infinity, -Infinity and NaN are not JSON. This makes strings of them.
std::string quote_non_finite(std::string_view text);

// Each of these refuses a value of another kind, with a message that follows the field's name.

void convert(const Json& json, bool& to);
void convert(const Json& json, int64_t& to);
void convert(const Json& json, double& to);
void convert(const Json& json, std::string& to);
void convert(const Json& json, std::map<std::string, int64_t>& to);

template <class T>
void convert(const Json& json, std::optional<T>& to) {
  to.reset();
  if (!json.is_null()) convert(json, to.emplace());
}

/// A single item stands for a list of one.
template <class T>
void convert(const Json& json, std::vector<T>& to) {
  to.clear();
  if (json.is_null()) return;
  for (const Json& item : json.is_array() ? json : Json::array({json}))
    convert(item, to.emplace_back());
}

/// Reads the fields of one object, and remembers which were asked for.
class JsonFields {
 public:
  explicit JsonFields(Json object) : object_(std::move(object)) {}

  /// Leaves `to` as it is, and returns false, if there is no such field.
  template <class T>
  bool read(const std::string& key, T& to) {
    const Json* value = find(key);
    try {
      if (value) convert(*value, to);
    } catch (const InputError& error) {
      reject("'{}' {}", key, error.what());
    }
    return value != nullptr;
  }

  const Json* find(const std::string& key) {
    asked_.insert(key);
    return object_.contains(key) ? &object_.at(key) : nullptr;
  }

  bool was_asked_for(const std::string& key) const { return asked_.contains(key); }

 private:
  Json object_;
  std::set<std::string> asked_;
};

}  // namespace kiln::generate
