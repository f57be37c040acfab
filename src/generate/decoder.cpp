#include "generate/decoder.h"

#include "generate/model_edits.h"
#include "generate/sizes.h"
#include "passes/match.h"
#include "program/program.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::generate {
namespace {

using onnx::ValueInfo;

/// What an input of a decoder is for.
enum class Role : uint8_t { Tokens, Mask, Positions, Slots, TableSwitch, KvCache, State, Other };

/// The decoder in its own sizes, with one new token in each row.
struct Imported {
  Imported(const onnx::Model& written, const CompileOptions& options);

  Graph graph;
  Value logits = nullptr;
  Values caches;
  std::vector<Decoder::State> states;
  Dim table_condition;
  std::optional<Dim> table_rows;  ///< Of the rotary tables that the condition picks.
  std::vector<Check> checks;
  std::map<std::string, Role> roles;
  Shape meanings;  ///< Of its size symbols, in those of sizes.h.
  bool checks_overflow = false;
};

const std::string& name_of_input(Value input) { return input->as<op::Input>()->name; }

/// Only the KV cache shows in the graph's structure. For the rest, exporters agree on names.
std::map<std::string, Role> roles_by_name(const onnx::Model& model) {
  static const std::map<std::string, Role> known = {
      {"input_ids", Role::Tokens},
      {"decoder_input_ids", Role::Tokens},
      {"attention_mask", Role::Mask},
      {"decoder_attention_mask", Role::Mask},
      {"position_ids", Role::Positions},
      {"cache_position", Role::Slots},
      {std::string(TableSwitch::kInput), Role::TableSwitch}};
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
    const size_t rank = role == Role::Slots ? 1 : role == Role::TableSwitch ? 0 : 2;
    // Multimodal RoPE has several positions for each token, which are all the same in a text.
    const bool is_multimodal = role == Role::Positions && input.shape->size() == 3;
    if (role != Role::Other && input.shape->size() != rank && !is_multimodal)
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

/// GenAI's past.0.conv goes with present.0.conv, and transformers.js's past_ssm.0 with
/// present_ssm.0.
bool are_past_and_present(std::string_view input, std::string_view output) {
  return std::ranges::any_of(std::array<std::string_view, 2>{"past_key_values", "past"},
                             [&](std::string_view past) {
                               return input.starts_with(past) &&
                                      output == "present" + std::string(input.substr(past.size()));
                             });
}

/// A recurrent or convolutional state is an input that must be given one of the `spare` outputs of
/// the step before. Held constant like other inputs, it would spoil every token but the first, so
/// it is refused unless the names say which output that is.
void find_states(Imported& decoder, const std::map<std::string, Value>& spare) {
  const auto has_role = [&](Value node, Role role) {
    return node->is<op::Input>() && decoder.roles.contains(name_of_input(node)) &&
           decoder.roles.at(name_of_input(node)) == role;
  };
  const std::vector<bool> follows_tokens =
      decoder.graph.depends_on([&](Value node) { return has_role(node, Role::Tokens); });
  const auto is_open = [&](const Dim& dim) {
    return !decoder.graph.symbols->resolve(dim).is_constant();
  };
  std::vector<std::string> refused;
  for (const Value input : decoder.graph.inputs) {
    if (!has_role(input, Role::Other)) continue;
    const std::string& name = name_of_input(input);
    // Open sizes beside the batch fit too much, so the name must then say that it is a state.
    const auto open_sizes = std::ranges::count_if(input->shape(), is_open);
    if (open_sizes > 1 && !name.starts_with("past")) continue;
    const bool has_fixed_size = open_sizes == 0 || (open_sizes == 1 && is_open(input->dim(0)));
    bool may_be_state = false;
    for (const auto& [output_name, output] : spare) {
      if (!follows_tokens[output->id]) continue;
      const bool is_named = are_past_and_present(name, output_name), fits = can_feed(output, input);
      may_be_state |= is_named || fits;
      if (!is_named || !fits || !has_fixed_size) continue;
      decoder.states.push_back({input, output});
      decoder.roles[name] = Role::State;
    }
    if (may_be_state && !has_role(input, Role::State)) refused.push_back(name);
  }
  if (!refused.empty())
    reject(
        "it cannot generate: the inputs {} are a state that each step hands to the next. Such an "
        "input must have fixed sizes beside its batch, and an output of its type whose name has "
        "'present' for its 'past'",
        bracketed(refused));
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

Imported::Imported(const onnx::Model& written, const CompileOptions& options) {
  onnx::Model model = written;
  pad_on_the_left(model);
  keep_last_logits(model);
  const std::optional<TableSwitch> tables = expose_table_switch(model);
  roles = roles_by_name(model);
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
  const bool is_one_graph =
      segment && segment->is_whole() && segment->graph.symbols->counts.empty();
  const auto condition =
      is_one_graph && tables ? known_dims(segment->graph.outputs.back()) : Shape{0};
  if (!is_one_graph || !condition || condition->size() != 1)
    reject("it cannot generate: its branches or its shapes depend on the values of its inputs");
  table_condition = condition->front();
  graph = prepare_graph(segment->graph, options);
  checks_overflow = needs_overflow_check(segment->graph, graph, options);

  std::map<std::string, Value> spare;
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const Value output = graph.outputs[i];
    const size_t before = caches.size();
    find_caches(output, *this);
    if (caches.size() != before) continue;
    const std::string& name = model.outputs.at(i).name;
    spare[name] = output;
    if (is_float(output->dtype()) && !name.starts_with("present") && (!logits || name == "logits"))
      logits = output;
  }
  for (const Value cache : caches)
    roles[name_of_input(input_beneath(cache->inputs[0]))] = Role::KvCache;
  std::erase_if(spare, [&](const auto& output) {
    return output.second == logits && !output.first.starts_with("present");
  });
  find_states(*this, spare);
  if (caches.empty() && states.empty())
    reject(
        "no KV cache was found: looked for past inputs that are concatenated into "
        "outputs, by Concat or by an attention operator; export the model with its KV cache");
  if (!logits || logits->rank() < 2 || logits->rank() > 3 || !is_fixed(logits->dim(-1), INT32_MAX))
    reject("its first output must be the logits, [batch, length, vocabulary], found {}",
           logits ? logits->type.to_string() : "only a cache");
  meanings = meanings_of(*this, signature);
  if (tables)
    table_rows =
        tables->rows_if_false + table_condition * (tables->rows_if_true - tables->rows_if_false);
}

/// What takes the place of an input, given its type for one token.
Value specialised_input(Builder& b, Value old, const Type& type, const Imported& imported,
                        Decoder& decoder) {
  const std::string& name = name_of_input(old);
  if (!imported.roles.contains(name))
    reject("a decoder that draws random numbers is not supported");
  const Role role = imported.roles.at(name);
  if (role == Role::KvCache || role == Role::State) return b.add(old->op, {}, type);
  if (role == Role::TableSwitch) return decoder.table_switch = b.add(old->op, {}, type);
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
  for (const auto& [input, next] : imported.states) {
    const State& state = states.emplace_back(State{copies[input->id], copies[next->id]});
    if (state.next->type != state.input->type || !static_extents(state.input->shape()))
      reject("the state '{}' is {} for one row, and comes back as {}", name_of_input(input),
             state.input->type.to_string(), state.next->type.to_string());
  }
  if (batch != 1 && !(others.empty() && states.empty()))
    reject("with the input '{}', its batch size must be open or 1, found {}",
           name_of_input(others.empty() ? states[0].input : others[0].input), batch);
  if (logits->rank() == 3) logits = b.slice(logits, 1, logits->dim(1) - 1, 1);
  logits = b.reshape(b.slice(logits, 0, 0, 1), {logits->dim(-1)});
  for (Check check : joined(imported.graph.symbols->checks(), imported.checks)) {
    check.left = exact(check.left);
    check.right = exact(check.right);
    if (check.left != check.right) checks.push_back(check);
  }
  table_condition = exact(imported.table_condition);
  if (imported.table_rows) {
    checks.push_back({Check::AtMost, symbol(kCachedTokens) + 1, exact(*imported.table_rows),
                      "each position must be in the rotary tables"});
  }
  checks_overflow = imported.checks_overflow;
  graph.outputs = joined(joined({logits}, caches),
                         mapped(states, [](const State& state) { return state.next; }));
}

}  // namespace kiln::generate
