#include "ir/graph.h"

#include "support/algorithm.h"

namespace kiln {

std::string_view Node::name() const {
  if (const auto* elementwise = as<op::Elementwise>()) return traits_of(elementwise->function).name;
  return std::visit([]<class Kind>(const Kind&) { return Kind::kName; }, op);
}

const op::Conv* Node::conv() const {
  if (const auto* quantised = as<op::QuantisedConv>()) return &quantised->conv;
  if (const auto* winograd = as<op::WinogradConv>()) return &winograd->conv;
  return as<op::Conv>();
}

const op::Attention* Node::attention() const {
  const auto* paged = as<op::PagedAttention>();
  return paged ? &paged->attention : as<op::Attention>();
}

Values terms_of(Value node) {
  if (node->is<op::BlockMask>()) return node->inputs;
  const op::Attention* attention = node->attention();
  return attention ? sublist(node->inputs, 3, 3 + count_terms(attention->score_mod)) : Values();
}

void add_origins(Origins& origins, const Origins& more) {
  // A value that every layer shares would otherwise collect a list as long as the model.
  constexpr size_t kMostOrigins = 64;
  for (const int origin : more) {
    if (origins.size() < kMostOrigins) find_or_append(origins, origin);
  }
}

Graph::Graph()
    : symbols(std::make_shared<Symbols>()), origins(std::make_shared<std::vector<std::string>>()) {}
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

Graph Graph::empty_like() const {
  Graph graph;
  graph.symbols = symbols;
  graph.origins = origins;
  return graph;
}

Value Graph::append(Op op, Values operands, Type type, Origins from) {
  storage_.push_back(
      std::make_unique<Node>(Node{std::move(op), std::move(operands), std::move(type),
                                  static_cast<int>(size()), std::move(from)}));
  nodes_.push_back(storage_.back().get());
  if (nodes_.back()->is<op::Input>()) inputs.push_back(nodes_.back());
  return nodes_.back();
}

void Graph::remove_dead_nodes() {
  std::vector<bool> live(size());
  for (const Value root : joined(inputs, outputs)) live[root->id] = true;
  for (size_t id = size(); id-- > 0;) {
    const Node& node = *nodes_[id];
    for (const Value operand : node.inputs) {
      if (live[id]) {
        live[operand->id] = true;
      } else if (node.is_view()) {
        add_aliases(operand->aliases, aliases_beneath(node, node.aliases));
      }
    }
  }
  std::erase_if(storage_, [&](const auto& node) { return !live[node->id]; });
  nodes_.clear();
  for (const auto& node : storage_) {
    node->id = static_cast<int>(size());
    nodes_.push_back(node.get());
  }
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(size());
  for (const Value node : nodes_) {
    for (const Value operand : node->inputs) ++counts[operand->id];
  }
  for (const Value output : outputs) ++counts[output->id];
  return counts;
}

std::vector<bool> Graph::depends_on(const std::function<bool(Value)>& test) const {
  std::vector<bool> depends(size());
  for (const Value node : nodes_)
    depends[node->id] = test(node) || std::ranges::any_of(node->inputs, [&](Value x) -> bool {
                          return depends[x->id];
                        });
  return depends;
}

std::string Graph::origin_of(Value node) const {
  return node->origins.empty() ? std::string(node->name()) : (*origins)[node->origins[0]];
}

}  // namespace kiln
