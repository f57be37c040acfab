#pragma once

/// The emulator's form of what the driver encodes for TMA.
struct EmulatedTensorMap {
  char* base;
  // NOLINTBEGIN(modernize-avoid-c-arrays): kernels have no <array>.
  long long extents[5], strides[4];
  struct Starts {
    long long first, count, stride;
  } starts[3];  ///< For a map of windows.
  // NOLINTEND(modernize-avoid-c-arrays)
};
