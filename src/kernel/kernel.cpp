#include "kernel/kernel.h"

#include <bit>

#include "ir/products.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::kernel {
namespace {

void add_lookups(std::vector<int>& values, const Dim& dim) {
  dim.mentions(
      [&](const Atom& atom) {
        if (atom.kind == Atom::Index && atom.id >= kFirstLookup)
          values.push_back(atom.id - kFirstLookup);
        return false;
      },
      Dim::Interned::Skip);
}

}  // namespace

bool Literal::operator==(const Literal& other) const {
  return std::bit_cast<uint64_t>(value) == std::bit_cast<uint64_t>(other.value);
}

const Dim* Instruction::expression() const {
  if (const auto* index = as<Index>()) return &index->value;
  if (const auto* test = as<Test>()) return &test->value;
  if (const auto* load = as<Load>()) return &load->offset;
  return nullptr;
}

std::vector<int> Instruction::dependencies() const {
  std::vector<int> all = operands;
  if (guard != kNoGuard) all.push_back(guard);
  if (const Dim* dim = expression()) add_lookups(all, *dim);
  return all;
}

std::vector<int> Kernel::results() const {
  std::vector<int> all;
  for (const Store& store : stores) {
    all.push_back(store.value);
    add_lookups(all, store.offset);
  }
  return all;
}

std::vector<int> Kernel::needed_by(const std::vector<int>& roots, bool through_reductions) const {
  std::vector<bool> is_needed(instructions.size());
  for (const int root : roots) is_needed[root] = true;
  std::vector<int> needed;
  for (int id = static_cast<int>(instructions.size()) - 1; id >= 0; --id) {
    if (!is_needed[id]) continue;
    needed.push_back(id);
    if (instructions[id].is_reduction() && !through_reductions) continue;
    for (const int dependency : instructions[id].dependencies()) is_needed[dependency] = true;
  }
  return {needed.rbegin(), needed.rend()};
}

bool Kernel::varies_with(const Dim& variable) const {
  return std::ranges::any_of(needed_by(results(), true), [&](int value) {
    const Dim* expression = instructions[value].expression();
    return expression && expression->mentions(variable);
  });
}

bool can_overwrite(const Kernel& kernel, const Store& store, int input) {
  if (store.once_per_row || kernel.inputs[input]->type.bytes() != store.output->type.bytes() ||
      kernel.inputs[input]->dtype() != store.output->dtype()) {
    return false;
  }
  return std::ranges::all_of(kernel.instructions, [&](const Instruction& instruction) {
    const auto* load = instruction.as<Load>();
    return !load || load->input != input || expand_remainders(load->offset) == store.offset;
  });
}

std::string name_of(const Group& group) {
  constexpr size_t kMostWords = 5;
  if (group.root->is_product()) {
    const ProductOperands operands = ProductOperands::of(group.root);
    const std::string kind = group.root->is_matmul() ? "matmul" : "conv";
    if (!group.root->is_quantised()) return kind + (operands.bias ? "_bias" : "");
    return kind + (is_float(operands.input->dtype()) ? "_fp8" : "_int8");
  }
  if (group.root->attention()) return group.results.empty() ? "attention" : "attention_bias";
  if (group.anchor) return std::string(group.root->name());
  std::vector<std::string> words;
  bool has_norm = false;
  for (auto member = group.members.rbegin(); member != group.members.rend(); ++member) {
    const Value node = *member;
    if (node->inputs.empty() || node->is_view() || node->applies(ScalarOp::Cast)) continue;
    // A norm is understood to come with its scale and bias.
    if (has_norm && (node->applies(ScalarOp::Mul) || node->applies(ScalarOp::Add))) continue;
    std::string word(node->name());
    if (const auto* reduce = node->as<op::Reduce>()) word = kiln::name_of(reduce->reducer);
    if (const auto* norm = node->as<op::Norm>()) {
      word = norm->centered ? "layer_norm" : "rms_norm";
      has_norm = true;
    }
    find_or_append(words, word);
  }
  if (words.empty()) return group.root->applies(ScalarOp::Cast) ? "cast" : "rearrange";
  return join(sublist(words, words.size() - std::min(words.size(), kMostWords), words.size()), "_");
}

}  // namespace kiln::kernel
