#pragma once

#include <fmt/core.h>

namespace kiln {

/// Formats a T, with plain "{}", as the text that `Spell` gives for it.
template <class T, class Text, Text (*Spell)(T)>
struct SpellingFormatter {
  constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  auto format(T value, fmt::format_context& context) const {
    return fmt::format_to(context.out(), "{}", Spell(value));
  }
};

}  // namespace kiln
