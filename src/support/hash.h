#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kiln {

/// 128 bits of XXH3 in hexadecimal: enough to name a thing by its content.
std::string content_hash(std::string_view bytes);

inline uint64_t mix(uint64_t seed, uint64_t value) {
  const uint64_t product = (seed ^ value) * 0x9e3779b97f4a7c15 + 1;
  return product ^ (product >> 29);
}

}  // namespace kiln
