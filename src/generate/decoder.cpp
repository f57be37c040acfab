#include "generate/decoder.h"

#include "generate/sizes.h"
#include "import/attribute_reader.h"
#include "passes/match.h"
#include "program/program.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::generate {
namespace {

using onnx::ValueInfo;

/// What an input of a decoder is for.
enum class Role : uint8_t { Tokens, Mask, Positions, Slots, KvCache, Other };

/// The decoder in its own sizes, with one new token in each row.
struct Imported {
  Imported(const onnx::Model& written, const CompileOptions& options);

  Graph graph;
  Value logits = nullptr;
  Values caches;
  std::vector<Check> checks;
  std::map<std::string, Role> roles;
  Shape meanings;  ///< Of its size symbols, in those of sizes.h.
  bool checks_overflow = false;
};

const std::string& name_of_input(Value input) { return input->as<op::Input>()->name; }

/// Only the KV cache shows in the graph's structure. For the rest, exporters agree on names.
std::map<std::string, Role> roles_by_name(const onnx::Model& model) {
  static const std::map<std::string, Role> known = {
      {"input_ids", Role::Tokens},       {"decoder_input_ids", Role::Tokens},
      {"attention_mask", Role::Mask},    {"decoder_attention_mask", Role::Mask},
      {"position_ids", Role::Positions}, {"cache_position", Role::Slots}};
  std::map<std::string, Role> roles;
  bool has_tokens = std::ranges::any_of(model.inputs, [](const ValueInfo& input) {
    return known.contains(input.name) && known.at(input.name) == Role::Tokens;
  });
  for (const ValueInfo& input : model.inputs) {
    if (!is_settled(input) || input.kind != ValueInfo::Tensor)
      reject("the input '{}' must be a tensor of a stated rank, found {}", input.name,
             input.describe());
    Role& role = roles[input.name] =
        known.contains(input.name) ? known.at(input.name) : Role::Other;
    if (!has_tokens && role == Role::Other && is_integer(input.dtype) && input.shape->size() == 2) {
      role = Role::Tokens;
      has_tokens = true;
    }
    const size_t rank = role == Role::Slots ? 1 : 2;
    if (role != Role::Other && input.shape->size() != rank)
      reject("the input '{}' must have {} axes, found {}", input.name, rank, input.describe());
  }
  return roles;
}

/// The input of which `x` is a part, rearranged or cast, or else null.
Value input_beneath(Value x) {
  while (x->is_view() || x->applies(ScalarOp::Cast) ||
         (x->is<op::Gather>() && std::all_of(x->inputs.begin() + 1, x->inputs.end(), splat_value)))
    x = x->inputs[0];
  return x->is<op::Input>() ? x : nullptr;
}

void find_caches(Value output, Imported& decoder) {
  if (const auto* concat = output->as<op::Concat>()) {
    const Value past = input_beneath(output->inputs[0]);
    const Dim& length = output->inputs[0]->dim(concat->axis);
    if (past && is_float(past->dtype()) && !length.is_constant() && contains(past->shape(), length))
      return void(find_or_append(decoder.caches, output));
  }
  if (!output->is_view() && !output->applies(ScalarOp::Cast) && !output->is<op::Concat>()) return;
  for (const Value operand : output->inputs) find_caches(operand, decoder);
  if (!output->is<op::Slice>()) return;
  // Generation keeps every entry, so it is right only until the model would have dropped one.
  for (int axis = 0; axis < output->rank(); ++axis) {
    const Dim& whole = output->inputs[0]->dim(axis);
    const auto is_length = [&](Value cache) {
      return cache->dim(cache->as<op::Concat>()->axis) == whole;
    };
    if (output->dim(axis) != whole && std::ranges::any_of(decoder.caches, is_length))
      decoder.checks.push_back({Check::AtMost, whole - 1, output->dim(axis),
                                "a cache that drops its oldest entries is not supported"});
  }
}

/// Whether `output` can be what `input` takes in the next step. An open size of the input fits any.
bool can_feed(Value output, Value input) {
  return output->dtype() == input->dtype() &&
         std::ranges::equal(output->shape(), input->shape(),
                            [](const Dim& given, const Dim& taken) {
                              return !taken.is_constant() || given == taken;
                            });
}

/// A recurrent or convolutional state is an input that must be given one of the `spare` outputs of
/// the step before. Held constant like other inputs, it would spoil every token but the first.
void refuse_states(const Imported& decoder, const Values& spare) {
  const std::vector<bool> follows_tokens = decoder.graph.depends_on([&](Value node) {
    return node->is<op::Input>() && decoder.roles.contains(name_of_input(node)) &&
           decoder.roles.at(name_of_input(node)) == Role::Tokens;
  });
  std::vector<std::string> states;
  for (const Value input : decoder.graph.inputs) {
    const std::string& name = name_of_input(input);
    if (!decoder.roles.contains(name) || decoder.roles.at(name) != Role::Other) continue;
    // Open sizes beside the batch fit too much, so the name must then say that it is a state.
    const auto open_sizes =
        std::ranges::count_if(input->shape(), [](const Dim& dim) { return !dim.is_constant(); });
    if (open_sizes > 1 && !name.starts_with("past")) continue;
    if (std::ranges::any_of(spare, [&](Value output) {
          return follows_tokens[output->id] && can_feed(output, input);
        }))
      states.push_back(name);
  }
  if (!states.empty())
    reject(
        "it cannot generate: the inputs {} are a state that each step hands to the next, and only "
        "a KV cache that grows with the sequence is carried",
        bracketed(states));
}

/// Its GroupQueryAttention nodes learn that no padding follows the past, so their present is a
/// plain Concat.
void pad_on_the_left(onnx::Model& model) {
  for (onnx::ModelNode& node : model.nodes) {
    if (node.domain != "com.microsoft" || node.op_type != "GroupQueryAttention") continue;
    node.attributes[std::string(kPaddedOnTheLeft)] = int64_t{1};
  }
}

Dim in_step_symbols(const Dim& old, const Shape& meanings) {
  return old.substitute([&](const AtomPtr& atom) {
    return atom->kind == Atom::Size ? std::optional(meanings[atom->id]) : std::nullopt;
  });
}

/// The graph need not know that all its batch sizes are one, or its lengths what they are.
Shape meanings_of(const Imported& decoder, const Signature& signature) {
  const Shape cache_lengths = mapped(decoder.caches, [](Value cache) {
    return cache->inputs[0]->dim(cache->as<op::Concat>()->axis);
  });
  Shape meanings;
  std::vector<std::pair<size_t, Dim>> dependent;
  int next_other = kFirstOther;
  for (const ValueInfo& input : signature.inputs) {
    const Role role = decoder.roles.at(input.name);
    for (size_t axis = 0; axis < input.shape->size(); ++axis) {
      if ((*input.shape)[axis].size) continue;
      const Dim own = Dim::size(static_cast<int>(meanings.size())),
                dim = decoder.graph.symbols->resolve(own);
      if (dim.is_constant()) {
        meanings.push_back(dim);
      } else if (role == Role::KvCache) {
        meanings.push_back(contains(cache_lengths, dim) ? symbol(kCachedTokens) : 1);
      } else if (axis == 0 && role != Role::Slots) {
        meanings.emplace_back(1);
      } else if (role == Role::Other && dim != own) {
        dependent.emplace_back(meanings.size(), dim);
        meanings.emplace_back();
      } else {
        meanings.push_back(role == Role::Other  ? Dim::size(next_other++)
                           : role == Role::Mask ? symbol(kCachedTokens) + 1
                                                : 1);
      }
    }
  }
  for (const auto& [number, dim] : dependent) meanings[number] = in_step_symbols(dim, meanings);
  return meanings;
}

Imported::Imported(const onnx::Model& written, const CompileOptions& options)
    : roles(roles_by_name(written)) {
  onnx::Model model = written;
  pad_on_the_left(model);
  Signature signature = signature_of(model, options);
  const auto tokens = std::ranges::find(
      signature.inputs, Role::Tokens, [&](const ValueInfo& input) { return roles.at(input.name); });
  if (tokens == signature.inputs.end())
    reject("no input takes tokens: looked for input_ids, or any integers [batch, length], among {}",
           bracketed(names_of(model.inputs)));

  std::optional<int64_t>& length = (*tokens->shape)[1].size;
  if (length.value_or(1) != 1)
    reject("it must take one token, or any number, and takes {}", *length);
  length = 1;
  auto first = import_model(model, signature);
  const auto* segment = std::get_if<Segment>(&first);
  if (!segment || !segment->is_whole() || !segment->graph.symbols->counts.empty())
    reject("it cannot generate: its branches or its shapes depend on the values of its inputs");
  graph = prepare_graph(segment->graph, options);
  checks_overflow = needs_overflow_check(segment->graph, graph, options);

  Values spare;
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const Value output = graph.outputs[i];
    const size_t before = caches.size();
    find_caches(output, *this);
    if (caches.size() != before) continue;
    spare.push_back(output);
    if (is_float(output->dtype()) && (!logits || model.outputs.at(i).name == "logits"))
      logits = output;
  }
  for (const Value cache : caches)
    roles[name_of_input(input_beneath(cache->inputs[0]))] = Role::KvCache;
  std::erase(spare, logits);
  refuse_states(*this, spare);
  if (caches.empty())
    reject(
        "no KV cache was found: looked for past inputs that are concatenated into "
        "outputs, by Concat or by an attention operator; export the model with its KV cache");
  if (!logits || logits->rank() < 2 || logits->rank() > 3 || !is_fixed(logits->dim(-1), INT32_MAX))
    reject("its first output must be the logits, [batch, length, vocabulary], found {}",
           logits ? logits->type.to_string() : "only a cache");
  meanings = meanings_of(*this, signature);
}

/// What takes the place of an input, given its type for one token.
Value specialised_input(Builder& b, Value old, const Type& type, const Imported& imported,
                        Decoder& decoder) {
  const std::string& name = name_of_input(old);
  if (!imported.roles.contains(name))
    reject("a decoder that draws random numbers is not supported");
  const Role role = imported.roles.at(name);
  if (role == Role::KvCache) return b.add(old->op, {}, type);
  if (role == Role::Other) {
    const bool is_per_row =
        old->rank() > 0 && type.shape[0] == 1 && (old->dim(0) != 1 || imported.logits->dim(0) == 1);
    return decoder.others.emplace_back(Decoder::Other{b.add(old->op, {}, type), is_per_row}).input;
  }
  // A model that fixes a batch of several rows reads the token in each.
  const Value scalar = role == Role::Tokens ? decoder.token
                       : role == Role::Mask ? b.size(1)
                                            : b.size(symbol(kCachedTokens));
  return b.broadcast(b.cast(scalar, type.dtype), type.shape);
}

}  // namespace

Decoder::Decoder(const onnx::Model& model, const CompileOptions& options) {
  const Imported imported(model, options);
  const auto exact = [&](const Dim& dim) { return in_step_symbols(dim, imported.meanings); };
  graph.origins = imported.graph.origins;
  Builder b(graph);
  token = b.add(op::Input{"token"}, {}, {DType::I64, {}});
  Values copies;
  for (const Value old : imported.graph.nodes()) {
    b.origins = old->origins;
    const Type type{old->dtype(), mapped(old->shape(), exact)};
    Op op = old->op;
    for_each_field(op, [&]<class Field>(std::string_view, Field& field) {
      if constexpr (std::is_same_v<Field, Shape>) field = mapped(field, exact);
    });
    const Values operands = mapped(old->inputs, [&](Value x) { return copies[x->id]; });
    copies.push_back(old->is<op::Input>() ? specialised_input(b, old, type, imported, *this)
                                          : b.add(op, operands, type));
  }
  caches = mapped(imported.caches, [&](Value cache) { return copies[cache->id]; });
  logits = copies[imported.logits->id];
  const Dim batch = logits->dim(0);
  if (batch != 1 && !others.empty())
    reject("with the input '{}', its batch size must be open or 1, found {}",
           name_of_input(others[0].input), batch);
  if (logits->rank() == 3) logits = b.slice(logits, 1, logits->dim(1) - 1, 1);
  logits = b.reshape(b.slice(logits, 0, 0, 1), {logits->dim(-1)});
  for (Check check : joined(imported.graph.symbols->checks(), imported.checks)) {
    check.left = exact(check.left);
    check.right = exact(check.right);
    if (check.left != check.right) checks.push_back(check);
  }
  checks_overflow = imported.checks_overflow;
}

std::optional<onnx::Model> with_branch(const onnx::Model& model, const std::string& condition,
                                       bool is_true) {
  const auto is_branch = [&](const onnx::ModelNode& node) {
    return node.op_type == "If" && node.inputs == std::vector{condition};
  };
  if (std::ranges::none_of(model.nodes, is_branch)) return std::nullopt;
  onnx::Model result = model;
  result.nodes.clear();
  for (const onnx::ModelNode& node : model.nodes) {
    result.nodes =
        joined(std::move(result.nodes),
               is_branch(node) ? AttributeReader(node)
                                     .get<onnx::Subgraph>(is_true ? "then_branch" : "else_branch")
                                     ->nodes
                               : std::vector{node});
  }
  std::erase_if(result.inputs, [&](const ValueInfo& input) { return input.name == condition; });
  result.initializers[condition] = Tensor::of<int64_t>(DType::Bool, {1}, {is_true});
  return result;
}

}  // namespace kiln::generate
