#include "targets/cuda/codegen/kernel_config.h"

#include <fmt/core.h>

#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {

KernelConfig KernelConfig::for_kernel(std::string_view kernel) const {
  KernelConfig config = *this;
  config.kernel_ = kernel;
  return config;
}

KernelConfig& KernelConfig::set_type(std::string_view name, DType dtype) {
  return add_member(fmt::format("using {} = {};", name, storage_type(dtype)));
}

KernelConfig& KernelConfig::set_int(std::string_view name, const Dim& constant) {
  const int64_t value = constant.constant().value();
  const char* type = value == static_cast<int32_t>(value) ? "int" : "i64";
  return add_member(fmt::format("static constexpr {} {} = {};", type, name, value));
}

KernelConfig& KernelConfig::set_bool(std::string_view name, bool value) {
  return add_member(fmt::format("static constexpr bool {} = {};", name, value));
}

KernelConfig& KernelConfig::set_real(std::string_view name, double value, DType dtype) {
  return add_member(fmt::format("static constexpr {} {} = {};", register_type(dtype), name,
                                spell_number(dtype, value)));
}

KernelConfig& KernelConfig::add_member(std::string_view code) {
  members_ += fmt::format("  {}\n", code);
  return *this;
}

std::string KernelConfig::include() const { return fmt::format("#include <{}.cuh>\n", kernel_); }

std::string KernelConfig::declarations(int threads) const {
  return fmt::format(R"(
struct Config {{
{}}};
using Kernel = {}::Kernel<Config>;
static_assert(Kernel::THREADS == {});
)",
                     members_, kernel_.substr(kernel_.rfind('/') + 1), threads);
}

}  // namespace kiln::cuda
