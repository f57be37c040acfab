#pragma once

// The stand-in for hopper.cuh's, in which AddressSanitizer checks that the last byte exists.
struct Ahead {
  const char* start;
  unsigned bytes;

  void fetch() const {
    if (bytes > 0) (void)*static_cast<const volatile char*>(start + bytes - 1);
  }
};
