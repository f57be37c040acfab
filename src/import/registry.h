#pragma once

#include <functional>
#include <map>

#include "import/node_context.h"

namespace kiln {

/// The values of a node's outputs. Null stands for one that is not computed.
struct Outputs {
  Outputs(Value value) : values{value} {}
  Outputs(const Formula& value) : values{value} {}
  Outputs(Values values) : values(std::move(values)) {}

  Values values;
};

using Importer = std::function<Outputs(NodeContext&)>;

constexpr int64_t kNewestOpset = 29;

/// Whether the standard operator of this name is taken at this opset. Beyond kNewestOpset, only
/// those are whose meaning is settled.
bool is_meaning_known(std::string_view name, int64_t opset);

struct OperatorInfo {
  std::string name;  ///< With its domain before it, unless that is the standard one.
  int64_t first_opset, last_opset;
  std::string limits;
};

/// The operators of one domain.
class OperatorDomain {
 public:
  explicit OperatorDomain(int64_t newest_opset) : newest_opset_(newest_opset) {}

  /// `importer` serves from the opset `since`, until that of another importer for this name.
  void add(const std::string& name, int64_t since, Importer importer);

  /// For docs/operators.md: what of an operator is refused, or should be known.
  void limit(const std::string& name, const std::string& text) { limits_[name] = text; }

  const Importer* find(const std::string& name, int64_t opset) const;
  void list(const std::string& prefix, std::vector<OperatorInfo>& operators) const;
  int64_t newest_opset() const { return newest_opset_; }

 private:
  int64_t newest_opset_;
  std::map<std::string, std::map<int64_t, Importer>> importers_;
  std::map<std::string, std::string> limits_;
};

struct Domains {
  OperatorDomain standard{kNewestOpset}, preview{1}, microsoft{1}, pytorch{1}, tensorrt{1};
  OperatorDomain experts{1};  ///< See expert_patterns.h.
};

/// Null if there is none.
const Importer* importer_of(const onnx::ModelNode& node);
/// The opset of a node that has no importer, and the cause or the remedy where one is known.
std::string why_unsupported(const onnx::ModelNode& node);

std::vector<OperatorInfo> imported_operators();

/// Each file of operators has one of these, which adds them to the registry:
///
///     const Registration kAbsOperators([](Domains& to) { to.standard.add("Abs", 1, absolute); });
struct Registration {
  explicit Registration(void (*add_operators)(Domains&));
};

}  // namespace kiln
