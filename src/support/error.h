#pragma once

#include <fmt/core.h>

#include <source_location>
#include <stdexcept>
#include <string_view>

namespace kiln {

/// The caller's usage, model or input is wrong.
struct InputError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// The device or the system failed.
struct SystemError : std::runtime_error {
  using runtime_error::runtime_error;
};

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
