#pragma once

#include <span>
#include <string>
#include <vector>

#include "support/blob_store.h"

namespace kiln::cuda {

struct Cubin {
  std::string image;
  std::string log;  ///< With ptxas's report of registers and spills.
  bool was_cached = false;
};

/// A file of src/targets/cuda/kernels, as it was at build time. Its name is its path from there.
struct Header {
  const char *name, *text;
};
std::span<const Header> kernel_headers();

/// As the driver counts: 13000 for 13.0. Throws SystemError if there is no NVRTC.
int nvrtc_version();
const std::string& nvrtc_path();

/// Where it shares a sum with such a shift, ptxas 13.0 may multiply by -2^31 in its place. It does
/// so at every level of optimisation but the lowest.
bool shifts_64_bits_by_31(std::string_view ptx);

/// Compiles on all cores whatever `store` and the disk cache lack, and leaves each image in
/// `store`. For a virtual architecture, such as "compute_80", an image is PTX.
std::vector<Cubin> compile_modules(const std::vector<std::string>& sources,
                                   const std::string& architecture, BlobStore* store = nullptr);

}  // namespace kiln::cuda
