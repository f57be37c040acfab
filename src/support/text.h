#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += fmt::format("{}", item);
    first = false;
  }
  return text;
}

/// "[1, 2, 3]"
template <class Range>
std::string bracketed(const Range& items) {
  return "[" + join(items) + "]";
}

/// Refuses a name that is not among them, as one for `what`.
size_t position_of(std::string_view name, std::span<const std::string_view> names,
                   std::string_view what);

std::vector<std::string> split(std::string_view text, char separator);

/// The whole of `text` as a decimal integer.
std::optional<int64_t> parse_integer(std::string_view text);

}  // namespace kiln
