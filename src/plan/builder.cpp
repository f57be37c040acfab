#include "plan/builder.h"

#include "support/algorithm.h"

namespace kiln::plan {
namespace {

/// For each node, its own and those of the views and roundings of it that are not stored.
std::vector<Aliases> gather_aliases(const Graph& graph, const std::vector<bool>& is_stored) {
  std::vector<Aliases> aliases = mapped(graph.nodes(), [](Value node) { return node->aliases; });
  for (size_t id = graph.size(); id-- > 0;) {
    const Node& node = *graph.nodes()[id];
    const bool rounds = node.applies(ScalarOp::Cast) && is_narrow_float(node.dtype()) &&
                        node.inputs[0]->dtype() == DType::F32;
    if (is_stored[id] || !(node.is_view() || rounds)) continue;
    add_aliases(aliases[node.inputs[0]->id], aliases_beneath(node, aliases[id]));
  }
  // A result that is narrowed in the model's name is widened again for the caller.
  for (const Value node : graph.nodes()) {
    if (!node->applies(ScalarOp::Cast) || !aliases[node->id].empty()) continue;
    const Value operand = node->inputs[0];
    if (!is_stored[operand->id] && is_narrow_float(operand->dtype()) && is_float(node->dtype()))
      aliases[node->id] = aliases[operand->id];
  }
  return aliases;
}

}  // namespace

PlanBuilder::PlanBuilder(const Graph& graph, const std::vector<bool>& is_stored,
                         bool reuses_buffers)
    : graph_(graph),
      plan_{.reuses_buffers = reuses_buffers},
      buffer_of_(graph.size(), -1),
      aliases_(gather_aliases(graph, is_stored)) {
  const auto add = [&](Buffer::Kind kind, Value node, int position) {
    plan_.buffers.push_back({kind, node->type.bytes(), position, {}, node->type});
    return static_cast<int>(plan_.buffers.size()) - 1;
  };
  for (int i = 0; i < std::ssize(graph.inputs); ++i)
    buffer_of_[graph.inputs[i]->id] = add(Buffer::Input, graph.inputs[i], i);
  for (int i = 0; i < std::ssize(graph.outputs); ++i) {
    const int buffer = add(Buffer::Output, graph.outputs[i], i);
    int& holder = buffer_of_[storage_of(graph.outputs[i])->id];
    if (holder < 0) holder = buffer;
    if (holder != buffer) copies_.emplace_back(holder, buffer);
    plan_.outputs.push_back(graph.outputs[i]->type);
  }
  for (const Value node : graph.nodes()) {
    if (is_stored[node->id] && buffer_of_[node->id] < 0)
      buffer_of_[node->id] = add(Buffer::Temporary, node, 0);
    if (node->is<op::Fill>()) buffer_of_[node->id] = buffer_of_[storage_of(node)->id];
    if (buffer_of_[node->id] >= 0) plan_.buffers[buffer_of_[node->id]].type = node->type;
  }
}

void PlanBuilder::begin_step(const std::string& name, const Values& members) {
  Origins origins;
  for (const Value member : members) {
    if (!member->inputs.empty()) add_origins(origins, member->origins);
  }
  std::ranges::sort(origins);
  step = {name, mapped(origins, [&](int origin) { return (*graph_.origins)[origin]; })};
  members_ = members;
}

// Of a table only what is picked is read, and of a Concat's result only a part is filled or read.
Value PlanBuilder::part_touched(Value member, int buffer) const {
  const auto holds = [&](Value x) { return buffer_of_[x->id] == buffer; };
  if (member->is<op::Gather>() && holds(member->inputs[0])) return member;
  if (part_written_by(member) && holds(member)) return part_written_by(member);
  if (member->has_extern_kernel()) return nullptr;
  const auto part = std::ranges::find_if(member->inputs, [&](Value x) {
    return x->is<op::Slice>() && storage_of(x->inputs[0])->is<op::Fill>() &&
           holds(storage_of(x->inputs[0]));
  });
  return part == member->inputs.end() ? nullptr : *part;
}

void PlanBuilder::end_step() {
  std::vector<Dim> bytes = {step.bytes};
  for (const int buffer : joined(step.reads, step.writes)) {
    Dim touched = plan_.buffers[buffer].bytes;
    for (const Value member : members_) {
      if (const Value part = part_touched(member, buffer))
        touched = minimum(touched, part->type.bytes());
    }
    bytes.push_back(touched);
  }
  step.bytes = sum_of(bytes);
  plan_.steps.push_back(std::move(step));
}

Address PlanBuilder::read(Value stored, const Dim& offset) {
  find_or_append(step.reads, buffer_of_[stored->id]);
  return {buffer_of_[stored->id], offset * size_of(stored->dtype())};
}

Address PlanBuilder::read_device_size(Value segment_ids) {
  const Value offsets = segment_ids->inputs[0];
  return read(storage_of(offsets), offsets->dim(0) - 1);
}

Address PlanBuilder::write(Value stored) {
  const int number = find_or_append(step.writes, buffer_of_[stored->id]);
  step.aliases.resize(step.writes.size());
  for (const auto& alias : aliases_[stored->id]) find_or_append(step.aliases[number], alias);
  return {buffer_of_[stored->id], 0};
}

int PlanBuilder::keep_within_step(Value stored) {
  const int buffer = buffer_of_[stored->id];
  std::erase(step.reads, buffer);
  if (const auto written = std::ranges::find(step.writes, buffer); written != step.writes.end()) {
    step.aliases.erase(step.aliases.begin() + (written - step.writes.begin()));
    step.writes.erase(written);
  }
  return buffer;
}

Address PlanBuilder::scratch(const Dim& bytes) {
  return {step.scratch.emplace_back(spare(bytes).buffer), 0};
}

Address PlanBuilder::spare(const Dim& bytes) {
  plan_.buffers.push_back({.bytes = bytes});
  return {static_cast<int>(plan_.buffers.size()) - 1, 0};
}

void PlanBuilder::allow_overwriting(const kernel::Kernel& kernel) {
  for (const kernel::Store& store : kernel.stores) {
    for (int input = 0; input < std::ssize(kernel.inputs); ++input) {
      const int old = buffer_of_[kernel.inputs[input]->id];
      if (plan_.buffers[old].kind == Buffer::Temporary && can_overwrite(kernel, store, input))
        plan_.buffers[buffer_of_[store.output->id]].overwrites.push_back(old);
    }
  }
}

Plan PlanBuilder::finish() && {
  for (const auto& [source, target] : copies_) {
    plan_.steps.push_back({.name = "copy",
                           .reads = {source},
                           .writes = {target},
                           .is_copy = true,
                           .bytes = 2 * plan_.buffers[target].bytes,
                           .aliases = {{}}});
  }
  return std::move(plan_);
}

}  // namespace kiln::plan
