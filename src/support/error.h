#pragma once

#include <fmt/core.h>

#include <source_location>
#include <string_view>

#include "graphkiln/error.hpp"

namespace kiln {

using graphkiln::Cancelled, graphkiln::InputError, graphkiln::SystemError;

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw InputError(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw SystemError(fmt::format(format, std::forward<Args>(args)...));
}

/// Reports a fault of Graphkiln's own.
[[noreturn]] void internal_error(std::string_view what,
                                 std::source_location where = std::source_location::current());

inline void ensure(bool invariant, std::string_view what,
                   std::source_location where = std::source_location::current()) {
  if (!invariant) internal_error(what, where);
}

/// Calls `body`, and puts `context` before the message of any InputError that it throws.
template <class Body>
decltype(auto) within(std::string_view context, const Body& body) {
  try {
    return body();
  } catch (const InputError& error) {
    reject("{}: {}", context, error.what());
  }
}

}  // namespace kiln
