#pragma once

#include "targets/cuda/plan/calls.h"

namespace kiln::cuda {

/// A kernel's parameters, and the arguments that its launches pass for them.
class Parameters {
 public:
  /// These three return what the kernel's code calls it.
  std::string add(std::string_view type, const std::string& name, const Argument& argument);
  std::string add(const std::string& name, const TensorMap& map) {
    return add("const GRID_CONSTANT TensorMap", name, map);
  }
  /// "nullptr", if there is no address.
  std::string add_optional(std::string_view type, const std::string& name,
                           const std::optional<Address>& address);

  /// An index expression as code. Each size that it mentions becomes a parameter. `name_of` gives
  /// the name of the variable with each number.
  std::string spell(const Dim& dim, const std::function<std::string(int)>& name_of = {});
  /// A size, for the whole of a warp to evaluate before it awaits the previous kernel.
  std::string spell_early(const Dim& size);
  /// A list of sizes, each as an int.
  std::string spell_ints(const Shape& sizes);

  /// Adds those of one of the kernels that share a launch. Returns `code`, which uses them, as a
  /// block.
  std::string adopt(const Parameters& part, const std::string& code);

  /// Whether the argument at this position is a device size, whose address is yet to be passed.
  bool is_device_size(size_t position) const;

  std::vector<std::string> declarations, names;
  std::vector<Argument> arguments;

 private:
  std::string size_for(const Dim& atom);

  std::vector<Dim> sizes_;  // Numbered as they are first used, so that like layers share a kernel.
};

}  // namespace kiln::cuda
