#include "support/error.h"

namespace kiln {

void internal_error(std::string_view what, std::source_location where) {
  const std::string_view path = where.file_name();
  throw std::logic_error(fmt::format("internal error: {} ({}:{})", what,
                                     path.substr(path.rfind('/') + 1), where.line()));
}

}  // namespace kiln
