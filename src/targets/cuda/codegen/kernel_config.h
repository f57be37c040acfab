#pragma once

#include "ir/type.h"

namespace kiln::cuda {

/// The Config with which one of the kernel templates is instantiated. Its header says what that
/// must have.
class KernelConfig {
 public:
  /// `kernel` is the header's path without its ending. The last part of that is its namespace.
  explicit KernelConfig(std::string_view kernel = {}) : kernel_(kernel) {}

  /// The same settings, for another template.
  KernelConfig for_kernel(std::string_view kernel) const;

  KernelConfig& set_type(std::string_view name, DType dtype);
  KernelConfig& set_int(std::string_view name, const Dim& constant);
  KernelConfig& set_bool(std::string_view name, bool value);
  /// In the register type of `dtype`.
  KernelConfig& set_real(std::string_view name, double value, DType dtype = DType::F32);
  /// Any other member, such as a function.
  KernelConfig& add_member(std::string_view code);

  /// Declares `Config`, and the instance `Kernel`, whose CTAs must have this many threads.
  std::string source(int threads) const { return include() + declarations(threads); }
  /// Its two parts.
  std::string include() const;
  std::string declarations(int threads) const;

 private:
  std::string_view kernel_;
  std::string members_;
};

}  // namespace kiln::cuda
