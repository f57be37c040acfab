#include "import/unsupported.h"

#include "import/registry.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

/// What is unsupported, and the first node that has it.
using FirstUsers = std::map<std::string, std::string>;

std::string list_users(std::string_view heading, const FirstUsers& users) {
  std::string lines(users.empty() ? "" : heading);
  for (const auto& [what, user] : users) lines += fmt::format("\n  {}, used by {}", what, user);
  return lines;
}

/// An importer decides which attributes it takes, but runs only once its inputs have types, which
/// an earlier refusal prevents. So this goes by the schemas, and serves only to complete a message.
bool is_unknown_attribute(const onnx::ModelNode& node, const std::string& attribute) {
  static const std::map<std::string, std::string_view> schemas = {
#include "import/attribute_names.def"
  };
  // Those that Graphkiln adds for itself are phrases, so that no file's can clash with them.
  if (attribute.find(' ') != std::string::npos) return false;
  const auto found =
      schemas.find(node.domain.empty() ? node.op_type : node.domain + "." + node.op_type);
  return found != schemas.end() && !contains(split(found->second, ' '), attribute);
}

}  // namespace

void require_supported_operators(const onnx::Model& model, Translator::IsHost is_host) {
  FirstUsers missing;
  for (const onnx::ModelNode* node : all_nodes(model)) {
    if (is_host(*node) || importer_of(*node)) continue;
    missing.try_emplace(
        fmt::format("{} (domain {}, {})", node->op_type,
                    node->domain.empty() ? "ai.onnx" : node->domain, why_unsupported(*node)),
        node->describe());
  }
  if (!missing.empty())
    reject("{}{}", list_users("unsupported operators:", missing),
           other_unknown_attributes(model, ""));
}

std::string other_unknown_attributes(const onnx::Model& model, std::string_view refusal) {
  FirstUsers unknown;
  for (const onnx::ModelNode* node : all_nodes(model)) {
    for (const auto& [name, value] : node->attributes) {
      if (is_unknown_attribute(*node, name))
        unknown.try_emplace(fmt::format("'{}' of {}", name, node->op_type), node->describe());
    }
  }
  std::erase_if(unknown, [&](const auto& entry) {
    const std::string quoted = entry.first.substr(0, entry.first.rfind(" of "));
    return refusal.find(entry.second) != std::string::npos &&
           refusal.find(quoted) != std::string::npos;
  });
  return list_users("\nunsupported attributes:", unknown);
}

}  // namespace kiln
