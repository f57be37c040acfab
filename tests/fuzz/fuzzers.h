#pragma once

#include <string>
#include <string_view>

namespace kiln {

/// Gives `bytes` to the fuzzer with this name. They may be refused, and need too much memory or
/// time. Any other exception is a find.
void fuzz(const std::string& name, std::string_view bytes);

}  // namespace kiln
