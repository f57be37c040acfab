#include "targets/cuda/codegen/parameters.h"

#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::cuda {
namespace {

/// See kernels/common/device_size.cuh.
constexpr std::string_view kDeviceSizeType = "DeviceSize";

}  // namespace

std::string Parameters::add(std::string_view type, const std::string& name,
                            const Argument& argument) {
  declarations.push_back(fmt::format("{} {}", type, name));
  names.push_back(name);
  arguments.push_back(argument);
  return name;
}

std::string Parameters::add_optional(std::string_view type, const std::string& name,
                                     const std::optional<Address>& address) {
  return address ? add(type, name, *address) : "nullptr";
}

std::string Parameters::size_for(const Dim& atom) {
  const size_t known = sizes_.size();
  std::string name = fmt::format("size{}", find_or_append(sizes_, atom));
  if (sizes_.size() == known) return name;
  return add(is_on_device(atom) ? kDeviceSizeType : "i64", name, atom);
}

bool Parameters::is_device_size(size_t position) const {
  return declarations[position].starts_with(kDeviceSizeType);
}

std::string Parameters::spell(const Dim& dim, const std::function<std::string(int)>& name_of) {
  return dim.format([&](const AtomPtr& factor) {
    const Atom& atom = *factor;
    if (atom.is_device_size()) return size_for(Dim(factor)) + ".get()";
    // The host works out an interned atom, which may be very long when it is spelled out.
    if (atom.is_interned() || atom.kind == Atom::Size) return size_for(Dim(factor));
    if (atom.kind == Atom::Index) return name_of(atom.id);
    if (atom.kind == Atom::Remainder)
      return "(" + spell(atom.left - atom.right * floor_div(atom.left, atom.right), name_of) + ")";
    const char* function = atom.kind == Atom::Min   ? "op::min<i64>"
                           : atom.kind == Atom::Max ? "op::max<i64>"
                           : atom.nonnegative       ? "natural_div"
                                                    : "floor_div";
    const std::string left = spell(atom.left, name_of);
    return fmt::format("{}({}, {})", function, left, spell(atom.right, name_of));
  });
}

std::string Parameters::spell_early(const Dim& size) {
  return size.format([&](const AtomPtr& factor) {
    return factor->is_device_size() ? size_for(Dim(factor)) + ".get_early()" : spell(Dim(factor));
  });
}

// The host does any division. A halved size that is narrowed and widened again becomes a shift by
// 31, and so would take the slow way round a fault of ptxas; see libraries/nvrtc.cpp.
std::string Parameters::spell_ints(const Shape& sizes) {
  const auto is_quotient = [](const Atom& atom) { return atom.kind == Atom::Quotient; };
  return join(mapped(sizes, [&](const Dim& size) {
    if (is_on_device(size)) return fmt::format("int({})", spell_early(size));
    const bool divides = size.mentions(is_quotient, Dim::Interned::Skip);
    return fmt::format("int({})", divides ? size_for(size) : spell(size));
  }));
}

std::string Parameters::adopt(const Parameters& part, const std::string& code) {
  const std::string suffix = fmt::format("_{}", names.size());
  std::string block = "{\n";
  for (size_t i = 0; i < part.names.size(); ++i) {
    declarations.push_back(part.declarations[i] + suffix);
    names.push_back(part.names[i] + suffix);
    arguments.push_back(part.arguments[i]);
    block += fmt::format("  {} = {};\n", part.declarations[i], names.back());
  }
  return block + code + "}\n";
}

}  // namespace kiln::cuda
