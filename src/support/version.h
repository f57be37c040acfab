#pragma once

namespace kiln {

/// "1.2.3"
const char* version();
/// "graphkiln 1.2.3 (commit ...)"
const char* describe_version();

}  // namespace kiln
