#include "support/text.h"

#include <algorithm>
#include <charconv>

#include "support/error.h"

namespace kiln {

size_t position_of(std::string_view name, std::span<const std::string_view> names,
                   std::string_view what) {
  const size_t position = std::ranges::find(names, name) - names.begin();
  if (position == names.size())
    reject("the {} must be one of {}, found '{}'", what, bracketed(names), name);
  return position;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

}  // namespace kiln
