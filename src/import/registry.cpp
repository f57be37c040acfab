#include "import/registry.h"

#include "support/algorithm.h"

namespace kiln {

void Domain::add(const std::string& name, int64_t since, Importer importer) {
  ensure(importers_[name].emplace(since, std::move(importer)).second,
         "an operator was added twice");
}

const Importer* Domain::find(const std::string& name, int64_t opset) const {
  const auto versions = importers_.find(name);
  if (versions == importers_.end() || opset > newest_opset_) return nullptr;
  const auto later = versions->second.upper_bound(opset);
  return later == versions->second.begin() ? nullptr : &std::prev(later)->second;
}

std::vector<std::string> Domain::names() const {
  return mapped(importers_, [](const auto& entry) { return entry.first; });
}

const std::map<std::string, Domain>& known_domains() {
  static const auto domains = [] {
    Domain standard(26), microsoft(1);
    add_elementwise_operators(standard);
    add_activation_operators(standard, microsoft);
    add_generator_operators(standard);
    add_shape_operators(standard);
    add_indexing_operators(standard);
    add_reduction_operators(standard);
    add_matrix_operators(standard, microsoft);
    add_norm_operators(standard, microsoft);
    add_convolution_operators(standard);
    add_rotary_operators(standard, microsoft);
    add_standard_attention(standard);
    add_microsoft_attention(microsoft);
    add_group_query_attention(microsoft);
    return std::map<std::string, Domain>{{"", standard}, {"com.microsoft", microsoft}};
  }();
  return domains;
}

}  // namespace kiln
