#pragma once

#include <stdexcept>

namespace graphkiln {

/// The caller's usage, model or input is wrong. A program that throws this stays usable.
struct __attribute__((visibility("default"))) InputError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// The device or the system failed.
struct __attribute__((visibility("default"))) SystemError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// A run was cancelled, or passed its time limit. The program stays usable.
struct __attribute__((visibility("default"))) Cancelled : SystemError {
  using SystemError::SystemError;
};

}  // namespace graphkiln
