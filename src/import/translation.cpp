#include "import/translation.h"

#include <unordered_map>

#include "import/constant_branches.h"
#include "import/known_sequences.h"
#include "import/registry.h"
#include "ir/fold.h"
#include "support/algorithm.h"
#include "support/limits.h"
#include "support/progress.h"
#include "support/text.h"

namespace kiln {
namespace {

using onnx::ValueInfo;

ValueInfo info_of(const std::string& name, const Type& type) {
  return {name, ValueInfo::Tensor, false, type.dtype,
          mapped(type.shape, [](const Dim& dim) { return onnx::Axis{dim.constant()}; })};
}

void check_fixed_sizes(const Type& type) {
  check_size(type.dtype,
             mapped(type.shape, [](const Dim& dim) { return dim.constant().value_or(1); }));
}

class SegmentBuilder {
 public:
  SegmentBuilder(const onnx::Model& model, const Signature& signature, Translator::IsHost is_host,
                 Graph graph)
      : model_(model), signature_(signature), is_host_(is_host), segment_{std::move(graph)} {}

  std::variant<Segment, Unknowns> run(const Work& work) && {
    add_inputs();
    std::vector<const onnx::ModelNode*> stack(work.nodes.rbegin(), work.nodes.rend());
    while (!stack.empty()) {
      report_progress("Reading the graph");
      const onnx::ModelNode& node = *stack.back();
      stack.pop_back();
      // Each stage passes over all the later nodes, so this is kept cheap.
      if (std::ranges::any_of(node.inputs, [&](auto& x) { return time_of(x) == Time::Later; }) &&
          non_tensors_.empty()) {
        defer(node, Time::Later);
        continue;
      }
      if (const auto unknowns = within(node.describe(), [&] { return place(node, stack); }))
        return *unknowns;
    }
    drop_unwanted_sequences(work);
    pass_on_to_rest(work);
    return std::move(segment_);
  }

 private:
  /// When a value comes to be.
  enum class Time : uint8_t { InGraph, OnHost, Later };

  void add_inputs() {
    Symbols& symbols = *graph_.symbols;
    for (const ValueInfo& input : signature_.inputs) {
      if (input.kind != ValueInfo::Tensor) {
        times_[input.name] = Time::OnHost;
        non_tensors_.insert(input.name);
        continue;
      }
      const Shape shape = mapped(*input.shape, [&](const onnx::Axis& axis) {
        if (axis.size) return Dim(*axis.size);
        symbol_owners_.push_back(input.name);
        return Dim::size(static_cast<int>(symbol_owners_.size()) - 1);
      });
      within(fmt::format("the input '{}'", input.name),
             [&] { check_fixed_sizes({input.dtype, shape}); });
      values_[input.name] = builder_.add(op::Input{input.name}, {}, {input.dtype, shape});
    }
    symbols.open_axes = static_cast<int>(symbol_owners_.size());
    for (const auto& [name, tensor] : signature_.values) values_[name] = builder_.constant(tensor);

    std::map<std::string, Shape> counts;
    for (int i = 0; signature_.is_inner && i < std::ssize(symbols.counts); ++i) {
      const int symbol = symbols.open_axes + i;
      if (!symbols.may_be_negative(symbol)) counts[symbols.counts[i]].push_back(Dim::size(symbol));
    }
    for (const auto& [name, elements] : counts) {
      Value& value = values_[name];
      value = builder_.cast(builder_.sizes(elements, value->shape()), value->dtype());
    }
  }

  Time time_of(const std::string& name) const {
    const auto found = times_.find(name);
    return found == times_.end() ? Time::InGraph : found->second;
  }

  /// Gives a node to the graph, the host or the rest, or puts a branch on `stack` in its place.
  std::optional<Unknowns> place(const onnx::ModelNode& node,
                                std::vector<const onnx::ModelNode*>& stack) {
    if (const onnx::ModelGraph* branch = known_branch(node)) {
      for (size_t i = branch->nodes.size(); i-- > 0;) stack.push_back(&branch->nodes[i]);
      return std::nullopt;
    }
    Time time = Time::InGraph;
    for (const std::string& name : node.reads()) time = std::max(time, time_of(name));
    if (time == Time::InGraph && chooses_between_tables(node)) return std::nullopt;
    const bool passes_on =
        node.domain.empty() && node.op_type == "Identity" && time == Time::OnHost;
    if (time != Time::Later && (passes_on || is_host_(node))) {
      if (!takes_from_known_sequence(node)) defer(node, Time::OnHost);
      return std::nullopt;
    }
    for (const std::string& name : is_host_(node) ? std::vector<std::string>() : node.inputs) {
      if (non_tensors_.contains(name))
        reject("the input '{}' must be a tensor, and is a sequence or is absent", name);
    }
    if (time != Time::InGraph) {
      defer(node, Time::Later);
      return std::nullopt;
    }
    try {
      add_node(node);
      return std::nullopt;
    } catch (const UnknownValue& unknown) {
      return find_out(unknown, node);
    }
  }

  /// Whether it is an If whose condition this graph has.
  bool has_condition(const onnx::ModelNode& node) const {
    return node.domain.empty() && node.op_type == "If" && node.inputs.size() == 1 &&
           !node.inputs[0].empty() && time_of(node.inputs[0]) == Time::InGraph;
  }

  bool chooses_between_tables(const onnx::ModelNode& node) {
    if (!has_condition(node)) return false;
    NodeContext context(graph_, node, {value_of(node.inputs[0])});
    const Values tables = choose_between_tables(context, model_.initializers);
    for (size_t i = 0; i < tables.size(); ++i) {
      if (!node.outputs[i].empty()) define(node.outputs[i], tables[i]);
    }
    return !tables.empty();
  }

  const onnx::ModelGraph* known_branch(const onnx::ModelNode& node) {
    if (!has_condition(node)) return nullptr;
    const auto condition = known_tensor(value_of(node.inputs[0]));
    if (!condition || condition->count() != 1) return nullptr;
    return AttributeReader(node)
        .get<onnx::Subgraph>(condition->values<double>()[0] != 0 ? "then_branch" : "else_branch")
        .get();
  }

  /// Whether the graph has the result of a node that would be the host's.
  bool takes_from_known_sequence(const onnx::ModelNode& node) {
    Values inputs;
    for (const std::string& name : node.inputs) {
      const bool is_tensor = !name.empty() && !(inputs.empty() && sequences_.has(name));
      if (is_tensor && time_of(name) != Time::InGraph) return false;
      inputs.push_back(is_tensor ? value_of(name) : nullptr);
    }
    NodeContext context(graph_, node, inputs);
    const Value tensor = sequences_.follow(context);
    if (tensor) define(node.outputs[0], tensor);
    return tensor != nullptr;
  }

  /// The host makes a known sequence only if something still wants it whole.
  void drop_unwanted_sequences(const Work& work) {
    if (sequences_.empty()) return;
    std::set<std::string> wanted(work.outputs.begin(), work.outputs.end());
    const auto add_reads = [&](const onnx::ModelNode* node) {
      for (const std::string& name : node->reads()) wanted.insert(name);
    };
    std::ranges::for_each(segment_.rest.nodes, add_reads);
    std::vector<const onnx::ModelNode*>& nodes = segment_.host_nodes;
    for (size_t i = nodes.size(); i-- > 0;) {
      const std::vector<std::string>& made = nodes[i]->outputs;
      if (made.size() == 1 && sequences_.has(made[0]) && !wanted.contains(made[0]))
        nodes[i] = nullptr;
      else
        add_reads(nodes[i]);
    }
    std::erase(nodes, nullptr);
  }

  void define(const std::string& name, Value value) {
    values_[name] = value;
    add_aliases(value->aliases, {std::make_shared<Alias>(name, value->dtype())});
  }

  void defer(const onnx::ModelNode& node, Time time) {
    (time == Time::OnHost ? segment_.host_nodes : segment_.rest.nodes).push_back(&node);
    for (const std::string& name : node.outputs) times_[name] = time;
  }

  void add_node(const onnx::ModelNode& node) {
    const Values inputs = mapped(node.inputs, [&](const std::string& name) {
      return name.empty() ? nullptr : value_of(name);
    });
    NodeContext context(graph_, node, inputs);
    context.call = [this](const onnx::ModelGraph& body, Value x) { return add_body(body, x); };
    Values results;
    try {
      results = (*importer_of(node))(context).values;
      for (const Value result : results) {
        if (result) check_fixed_sizes(result->type);
      }
    } catch (const InputError& error) {
      const auto describe = [](Value input) { return input ? input->type.to_string() : "none"; };
      reject("{} (its inputs are {})", error.what(),
             inputs.empty() ? "none" : join(mapped(inputs, describe)));
    }
    context.reject_leftovers();
    for (int i = 0; i < std::min(std::ssize(results), std::ssize(node.outputs)); ++i) {
      const std::string& name = node.outputs[i];
      if (!results[i] || name.empty()) continue;
      const auto length = context.lengths().find(i);
      if (length == context.lengths().end()) {
        define(name, results[i]);
        continue;
      }
      const Truncation& cut = segment_.truncations.emplace_back(
          Truncation{name, name + ", padded", name + ", its length", length->second.axis});
      values_[cut.padded] = results[i];
      values_[cut.length] = length->second.value;
      times_[name] = Time::OnHost;
    }
    if (context.lengths().empty()) added_.push_back(&node);
  }

  Value add_body(const onnx::ModelGraph& body, Value argument) {
    if (body.inputs.size() != 1 || body.outputs.size() != 1)
      reject("a subgraph must have one input and one output");
    values_[body.inputs[0].name] = argument;
    for (const onnx::ModelNode& node : body.nodes) {
      within(node.describe(), [&] {
        const size_t truncations = segment_.truncations.size();
        if (!is_host_(node)) add_node(node);
        if (is_host_(node) || segment_.truncations.size() > truncations)
          reject("this subgraph cannot hold control flow, or sizes that depend on data");
      });
    }
    return value_of(body.outputs[0].name);
  }

  Value value_of(const std::string& name) {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    const auto initializer = model_.initializers.find(name);
    if (initializer != model_.initializers.end())
      return values_[name] = builder_.constant(initializer->second);
    for (const onnx::ModelNode* node : all_nodes(model_)) {
      if (contains(node->outputs, name))
        reject("the output '{}' of {} is not supported", name, node->describe());
    }
    reject("nothing defines the value '{}'", name);
  }

  /// `node` needs the elements of `value`. In order of preference: inputs become sizes, inputs
  /// become constants, or the node waits until this graph has computed them.
  std::optional<Unknowns> find_out(const UnknownValue& unknown, const onnx::ModelNode& node) {
    const Value value = unknown.value;
    const Value source = beneath_reshapes(value);
    auto [sources, is_foldable] = sources_of(value);
    is_foldable |= source->is<op::Input>() && lists_outputs(value, node);
    std::vector<std::string>& counts = graph_.symbols->counts;
    for (const std::string& name : sources.values) {
      const Value input = values_.contains(name) ? values_.at(name) : nullptr;
      if (!signature_.is_inner || unknown.is_bound || !is_foldable || !input ||
          !is_integer(input->dtype()))
        continue;
      if (graph_.symbols->signed_counts.erase(name) > 0) return Unknowns{.shapes = {name}};
      if (contains(counts, name)) continue;
      const auto elements = input->type.count().constant();
      // Sums over hundreds of symbols are slow to simplify, so a long list is fixed instead.
      if (elements == 0 || elements > kMostFoldedElements) continue;
      if (elements) counts.insert(counts.end(), *elements, name);
      return Unknowns{.shapes = {name}};
    }
    const auto operand = std::ranges::find_if(node.inputs, [&](const std::string& name) {
      return !name.empty() && beneath_reshapes(value_of(name)) == source;
    });
    const bool can_wait = operand != node.inputs.end() && !source->is<op::Input, op::Constant>() &&
                          !known_dims(source);
    const bool can_fix = is_foldable && !sources.values.contains(std::string(kDrawInput)) &&
                         !(sources.shapes.empty() && sources.values.empty());
    const bool is_better_fixed =
        !signature_.is_inner && sources.shapes.empty() && !unknown.is_bound;
    if (can_fix && (!can_wait || is_better_fixed)) return sources;
    if (!can_wait)
      reject("a list of more than {} sizes or axes is not supported", kMostFoldedElements);
    must_be_computed_.insert(*operand);
    defer(node, Time::Later);
    return std::nullopt;
  }

  /// The inputs that `value` depends on, and whether fixing them would make it a constant.
  std::pair<Unknowns, bool> sources_of(Value value) const {
    const Symbols& symbols = *graph_.symbols;
    Unknowns unknowns;
    std::vector<bool> needed(graph_.size());
    needed[value->id] = true;
    bool is_foldable = true;
    for (int id = value->id; id >= 0; --id) {
      if (!needed[id]) continue;
      const Value node = graph_.nodes()[id];
      for (const Value operand : node->inputs) needed[operand->id] = true;
      if (const auto* input = node->as<op::Input>()) unknowns.values.insert(input->name);
      const auto* sizes = node->as<op::Sizes>();
      for (const Dim& dim : sizes ? sizes->values : node->shape()) {
        dim.mentions([&](const Atom& atom) {
          if (atom.kind != Atom::Size) return false;
          atom.id < symbols.open_axes
              ? unknowns.shapes.insert(symbol_owners_[atom.id])
              : unknowns.values.insert(symbols.counts[atom.id - symbols.open_axes]);
          return false;
        });
      }
      // An open size may be any size, unless it is the length of the list itself.
      is_foldable &= is_small(*node) ||
                     (!node->type.count().is_constant() &&
                      symbols.resolve(node->type.count()) == symbols.resolve(value->type.count()));
    }
    return {unknowns, is_foldable};
  }

  /// Has the rest repeat the nodes that follow from sizes and constants alone, so that it knows
  /// their values as well as this graph does. Returns what else it reads.
  std::set<std::string> repeat_cheap_nodes() {
    std::vector<const onnx::ModelNode*>& rest = segment_.rest.nodes;
    const std::vector<bool> reads_data = graph_.depends_on(&Node::is<op::Input>);
    const auto is_repeatable = [&](const std::string& name) {
      return !must_be_computed_.contains(name) &&
             (!values_.contains(name) || !reads_data[values_.at(name)->id]);
    };
    std::set<std::string> needed;
    const auto add_needs = [&](const onnx::ModelNode& node) {
      for (const std::string& name : node.outputs) needed.erase(name);
      for (const std::string& name : node.reads()) {
        if (!model_.initializers.contains(name)) needed.insert(name);
      }
    };
    std::ranges::reverse(rest);
    for (const onnx::ModelNode* node : rest) add_needs(*node);
    for (size_t i = added_.size(); i-- > 0;) {
      const std::vector<std::string>& outputs = added_[i]->outputs;
      if (std::ranges::none_of(outputs,
                               [&](const std::string& name) { return needed.contains(name); }))
        continue;
      if (std::ranges::all_of(outputs, is_repeatable)) {
        rest.push_back(added_[i]);
        add_needs(*added_[i]);
      }
    }
    std::ranges::reverse(rest);
    return needed;
  }

  void add_result(const std::string& name) {
    const bool is_given = std::ranges::count(signature_.inputs, name, &ValueInfo::name) > 0;
    if (is_given || time_of(name) != Time::InGraph || !results_.insert(name).second) return;
    segment_.results.push_back(name);
    graph_.outputs.push_back(value_of(name));
  }

  ValueInfo describe_for_rest(const std::string& name) {
    const auto given = std::ranges::find(signature_.inputs, name, &ValueInfo::name);
    if (given != signature_.inputs.end()) return *given;
    if (time_of(name) == Time::InGraph) return info_of(name, value_of(name)->type);
    const auto cut = std::ranges::find(segment_.truncations, name, &Truncation::name);
    if (cut == segment_.truncations.end()) return {name};
    ValueInfo info = info_of(name, value_of(cut->padded)->type);
    (*info.shape)[cut->axis].size.reset();
    return info;
  }

  void pass_on_to_rest(const Work& work) {
    for (const std::string& name : work.outputs) {
      add_result(name);
      if (time_of(name) == Time::Later) segment_.rest.outputs.push_back(name);
    }
    for (const Truncation& cut : segment_.truncations) {
      add_result(cut.padded);
      add_result(cut.length);
    }
    for (const onnx::ModelNode* node : segment_.host_nodes) {
      for (const std::string& name : node->reads()) {
        if (contains(node->inputs, name) || !model_.initializers.contains(name)) add_result(name);
      }
    }
    Signature& next = segment_.rest_signature;
    next.is_inner = true;
    next.stage = signature_.stage + 1;
    if (next.stage > limits::kStages)
      reject("the host would have to step in more than {} times in a row", limits::kStages);
    for (const std::string& name : repeat_cheap_nodes()) {
      add_result(name);
      next.inputs.push_back(describe_for_rest(name));
      if (signature_.values.contains(name)) next.values[name] = signature_.values.at(name);
    }
  }

  const onnx::Model& model_;
  const Signature& signature_;
  Translator::IsHost is_host_;
  Segment segment_;
  Graph& graph_ = segment_.graph;
  Builder builder_{graph_};
  std::unordered_map<std::string, Value> values_;
  std::unordered_map<std::string, Time> times_;
  KnownSequences sequences_;
  std::vector<std::string> symbol_owners_;
  std::vector<const onnx::ModelNode*> added_;
  std::set<std::string> non_tensors_, must_be_computed_, results_;
};

}  // namespace

std::variant<Segment, Unknowns> walk_nodes(const onnx::Model& model, const Work& work,
                                           const Signature& signature, Translator::IsHost is_host,
                                           Graph graph) {
  return SegmentBuilder(model, signature, is_host, std::move(graph)).run(work);
}

}  // namespace kiln
