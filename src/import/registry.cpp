#include "import/registry.h"

#include "import/expert_patterns.h"

namespace kiln {

void OperatorDomain::add(const std::string& name, int64_t since, Importer importer) {
  ensure(importers_[name].emplace(since, std::move(importer)).second,
         "an operator was added twice");
}

const Importer* OperatorDomain::find(const std::string& name, int64_t opset) const {
  const auto versions = importers_.find(name);
  if (versions == importers_.end()) return nullptr;
  const auto later = versions->second.upper_bound(opset);
  return later == versions->second.begin() ? nullptr : &std::prev(later)->second;
}

void OperatorDomain::list(const std::string& prefix, std::vector<OperatorInfo>& operators) const {
  for (const auto& [name, versions] : importers_)
    operators.push_back({prefix + name, versions.begin()->first, newest_opset_,
                         limits_.contains(name) ? limits_.at(name) : ""});
}

namespace {

Domains& registry() {
  static Domains all;
  return all;
}

/// By name, which is empty for the standard operators.
const std::map<std::string, const OperatorDomain*>& known_domains() {
  static const std::map<std::string, const OperatorDomain*> domains = {
      {"", &registry().standard},
      {"ai.onnx.preview", &registry().preview},
      {"com.microsoft", &registry().microsoft},
      {"org.pytorch.aten", &registry().pytorch},
      {"trt", &registry().tensorrt}};
  return domains;
}

/// Null if it is not known.
const OperatorDomain* domain_of(const onnx::ModelNode& node) {
  // TensorRT finds a plugin by its name alone, so exporters spell its domain in several ways.
  if (node.domain == "TRT" || node.domain == "trt.plugins") return &registry().tensorrt;
  if (node.domain == kExpertsDomain) return &registry().experts;
  const auto found = known_domains().find(node.domain);
  return found == known_domains().end() ? nullptr : found->second;
}

}  // namespace

Registration::Registration(void (*add_operators)(Domains&)) { add_operators(registry()); }

const Importer* importer_of(const onnx::ModelNode& node) {
  const OperatorDomain* domain = domain_of(node);
  if (!domain) return nullptr;
  const bool is_known = node.domain.empty() ? is_meaning_known(node.op_type, node.opset)
                                            : node.opset <= domain->newest_opset();
  return is_known ? domain->find(node.op_type, node.opset) : nullptr;
}

std::string why_unsupported(const onnx::ModelNode& node) {
  static const std::map<std::string, std::string_view> remarks = {
      {"com.microsoft.nchwc",
       "this layout is private to one CPU; export the model again, or have ONNX Runtime save it at "
       "the level ORT_ENABLE_EXTENDED"},
      {"ai.onnx.ml", "classical machine learning is not supported"},
      {"ai.onnx.preview.training", "training is not supported"},
      {"DynamicScale", "AMD's microscaling is not supported"},
      {"MXFixNeuron", "AMD's microscaling is not supported"},
      {"MXQuantizeDequantize", "AMD's microscaling is not supported"},
      {"ImageDecoder", "decoding images is not supported"},
      {"RegexFullMatch", "strings are not supported"},
      {"StringConcat", "strings are not supported"},
      {"StringNormalizer", "strings are not supported"},
      {"StringSplit", "strings are not supported"}};
  const std::string opset =
      node.opset == 0 ? "which the model does not import" : fmt::format("opset {}", node.opset);
  const OperatorDomain* domain = domain_of(node);
  if (domain && node.opset > domain->newest_opset())
    return fmt::format("{}; the newest supported is {}, so export the model for that", opset,
                       domain->newest_opset());
  const auto remark = remarks.find(remarks.contains(node.domain) ? node.domain : node.op_type);
  return remark == remarks.end() ? opset : fmt::format("{}; {}", opset, remark->second);
}

std::vector<OperatorInfo> imported_operators() {
  std::vector<OperatorInfo> operators;
  for (const auto& [name, domain] : known_domains())
    domain->list(name.empty() ? "" : name + ".", operators);
  return operators;
}

}  // namespace kiln
