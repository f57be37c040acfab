#include "targets/cuda/codegen/emitter.h"

#include <array>
#include <cmath>

#include "support/algorithm.h"
#include "support/error.h"
#include "support/text.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

using namespace kernel;

constexpr int kRow = kFirstLookup - 3, kVector = kRow + 1, kElement = kRow + 2;

// These are indexed by a Variation.
constexpr std::array kLoops = {"", "EACH(k, ITEMS) ", "EACH(e, V) ", "EACH(k, ITEMS) EACH(e, V) "};
constexpr std::array kExtents = {"", "[ITEMS]", "[V]", "[ITEMS][V]"};
constexpr std::array kSubscripts = {"", "[k]", "[e]", "[k][e]"};

/// Whether it is cast to its own type. See ir/fence.h.
bool is_fenced(const Kernel& kernel, const Instruction& instruction) {
  return std::ranges::any_of(kernel.instructions, [&](const Instruction& user) {
    return user.applies(ScalarOp::Cast) && user.dtype == instruction.dtype &&
           &kernel.instructions[user.operands[0]] == &instruction;
  });
}

/// The namespace in common/scalar.cuh that has the form of a function which suits this use of it.
std::string_view namespace_of(const Kernel& kernel, const Instruction& instruction) {
  using enum ScalarOp;
  const ScalarOp function = instruction.as<Apply>()->function;
  if (is_narrow_float(instruction.dtype))
    return contains(std::array{Gelu, GeluTanh, Sigmoid}, function) ? "op::narrow" : "op";
  const bool has_strict_form =
      is_float(instruction.dtype) && (function == Mul || function == Rsqrt);
  return has_strict_form && is_fenced(kernel, instruction) ? "op::strict" : "op";
}

/// Whether it loads bytes that are only ever cast to float32, which a load does faster itself.
bool is_only_widened(const Kernel& kernel, int value) {
  const auto needs_bytes = [&](const Instruction& user) {
    return contains(user.dependencies(), value) &&
           !(user.applies(ScalarOp::Cast) && user.dtype == DType::F32);
  };
  const Instruction& instruction = kernel.instructions[value];
  return instruction.as<Load>() && is_byte(instruction.dtype) &&
         !contains(kernel.results(), value) &&
         std::ranges::none_of(kernel.instructions, needs_bytes);
}

}  // namespace

bool is_passed_in(const Kernel& kernel, const Instruction& instruction) {
  const auto* literal = instruction.as<Literal>();
  return literal && instruction.dtype == DType::F32 && std::isfinite(literal->value) &&
         std::ranges::any_of(kernel.instructions, is_quantised_type, &Instruction::dtype);
}

Emitter::Emitter(const Kernel& kernel, Parameters& parameters, const Traversal& order)
    : kernel_(kernel), parameters_(parameters) {
  follow(order);
}

Emitter::Emitter(const Kernel& kernel, Parameters& parameters, int width, const EpilogueMap& map)
    : kernel_(kernel), parameters_(parameters), map_(map) {
  follow({sublist(map.variables, 0, map.row_axes),
          sublist(map.variables, map.row_axes, map.variables.size()), width});
}

Emitter::Emitter(const Kernel& kernel, Parameters& parameters, std::vector<std::string> variables)
    : kernel_(kernel), parameters_(parameters), names_(std::move(variables)) {
  find_variations();
}

void Emitter::follow(const Traversal& order) {
  const Dim row = Dim::index(kRow, order.row_count());
  if (map_) row_ = row;
  width_ = order.width;
  vector_ = Dim::index(kVector, order.column_count());
  element_ = Dim::index(kElement, width_);
  of_rows_ = order.spans_rows ? kByElement : 0;
  may_lack_columns_ = kernel_.reduces && !is_less(0, order.column_count());
  variables_ = joined(order.rows, order.columns);
  localised_ = order.coordinates(row, vector_, element_);
  if (const Dim length = order.strip > 0 ? extent_of(variables_.back()).value() : 0;
      order.strip > 0 && !exact_div(length, order.strip)) {
    const Dim first = expand_remainders(order.coordinates(row, vector_, 0).back());
    has_item_ += fmt::format(" && {} < {}", spell_local(first), parameters_.spell(length));
  }
  find_variations();
}

bool Emitter::reads_fragment(const Instruction& instruction) const {
  return map_ && instruction.loads(map_->input);
}

void Emitter::find_variations() {
  // The elements of a vector are in different columns, unless they are in different rows.
  const Variation by_element = of_rows_ != 0 ? kByElement : kByItem | kByElement;
  for (const Instruction& instruction : kernel_.instructions) {
    const Dim local = local_expression(instruction);
    Variation variation = 0;
    if (local.mentions(element_) || reads_fragment(instruction)) variation |= by_element;
    if (local.mentions(vector_) || local.mentions(row_)) variation |= kByItem;
    for (const int dependency : instruction.dependencies()) variation |= variations_[dependency];
    variations_.push_back(instruction.is_reduction() ? of_rows_ : variation);
  }
}

void Emitter::check_overflow(int value) {
  const Variation variation = variations_[value];
  const auto expect = [&](std::string_view what) {
    line(fmt::format("{}overflow.expect_{}({}, {});", kLoops[variation], what, element(value),
                     guard(kernel_.instructions[value], variation)));
  };
  if (contains(kernel_.must_be_finite, value)) expect("finite");
  if (contains(kernel_.must_fit_half, value)) expect("to_fit");
}

void Emitter::compute(const std::vector<int>& values, Variation most) {
  std::vector<int> emitted;
  for (const int value : kernel_.needed_by(values, false)) {
    const auto is_known = [&](const std::vector<int>& scope) { return contains(scope, value); };
    if ((variations_[value] & ~most) != 0 || std::ranges::any_of(scopes_, is_known)) continue;
    emit(value);
    scopes_.back().push_back(value);
    emitted.push_back(value);
  }
  // A check waits for its value, so the checks come after all the loads have started.
  for (const int value : emitted) check_overflow(value);
}

void Emitter::define(int value, const std::string& expression) {
  if (of_rows_ == 0) {
    line(fmt::format("const auto v{} = {};", value, expression));
  } else {
    line(fmt::format("const auto finish{} = [&](int e) {{ return {}; }};", value, expression));
    line(fmt::format("decltype(finish{0}(0)) v{0}[V];", value));
    line(fmt::format("EACH(e, V) v{0}[e] = finish{0}(e);", value));
  }
  scopes_.back().push_back(value);
  check_overflow(value);
}

void Emitter::emit(int value) {
  const Instruction& instruction = kernel_.instructions[value];
  const Variation variation = variations_[value];
  const std::string_view type =
      register_type(is_only_widened(kernel_, value) ? DType::F32 : instruction.dtype);
  if (variation == 0)
    return line(fmt::format("const {} v{} = {};", type, value, expression(instruction, variation)));

  line(fmt::format("{} v{}{};", type, value, kExtents[variation]));
  const auto* load = instruction.as<Load>();
  if (reads_fragment(instruction)) {
    const int64_t distance = expand_remainders(load->offset).offset() - map_->first_column;
    return line(fmt::format("EACH(k, ITEMS) tile.read(v{}[k], k, {});", value, distance));
  }
  const Variation by_item = variation & kByItem;
  const bool has_one_guard =
      (instruction.guard == kNoGuard || (variations_[instruction.guard] & kByElement) == 0) &&
      (by_item != 0 || !may_lack_columns_);
  if (const auto offset =
          load && has_one_guard ? vector_offset(local_expression(instruction)) : std::nullopt) {
    return line(fmt::format("{}load(v{}{}, in{}, {}, {});", kLoops[by_item], value,
                            kSubscripts[by_item], load->input, spell_local(*offset),
                            guard(instruction, variation)));
  }
  line(fmt::format("{}{} = {};", kLoops[variation], element(value),
                   expression(instruction, variation)));
}

std::string Emitter::expression(const Instruction& instruction, Variation variation) const {
  const auto operands = mapped(instruction.operands, [&](int operand) { return element(operand); });
  const std::string dim = spell_local(local_expression(instruction));
  return std::visit(
      Overloaded{
          [&](const Literal& literal) {
            if (!is_passed_in(kernel_, instruction))
              return spell_number(instruction.dtype, literal.value);
            return fmt::format("bit_cast<float>(u32(number{}))",
                               &instruction - kernel_.instructions.data());
          },
          [&](const Index&) {
            return fmt::format("{}({})", register_type(instruction.dtype), dim);
          },
          [&](const Test&) { return dim + " >= 0"; },
          [&](const Load& load) {
            return fmt::format("load(in{}, {}, {})", load.input, dim,
                               guard(instruction, variation));
          },
          [&](const Apply& apply) {
            std::string target;
            if (apply.function == ScalarOp::Cast || apply.function == ScalarOp::Saturate)
              target = fmt::format("<{}>", storage_type(instruction.dtype));
            if (apply.function == ScalarOp::Bitcast) {
              target =
                  fmt::format("<{}, {}>", storage_type(instruction.dtype),
                              storage_type(kernel_.instructions[instruction.operands[0]].dtype));
            }
            return fmt::format("{}::{}{}({})", namespace_of(kernel_, instruction),
                               traits_of(apply.function).name, target, join(operands));
          },
          [&](const Lookup& lookup) {
            if (lookup.fault == kNoFault) return operands[0];
            return fmt::format("lookup<{}>({}, {}, faults[{}], {})", lookup.wraps, operands[0],
                               parameters_.spell(lookup.extent), lookup.fault,
                               guard(instruction, variation));
          },
          [&](const Normalise&) {
            return fmt::format("{}.normalise({})", operands[1], operands[0]);
          },
          [](const auto&) -> std::string {
            internal_error("a reduction is needed before its phase");
          },
      },
      instruction.op);
}

std::string Emitter::guard(const Instruction& instruction, Variation variation) const {
  std::vector<std::string> conditions;
  if ((variation & kByItem) != 0) conditions.push_back(has_item_);
  if (instruction.guard != kNoGuard) conditions.push_back(element(instruction.guard));
  // What would be the same element in every column need not exist where there are no columns.
  const auto* load = instruction.as<Load>();
  if (load && (variation & kByItem) == 0 && may_lack_columns_) {
    conditions.push_back(fmt::format("u64({}) < u64({})",
                                     spell_local(local_expression(instruction)),
                                     parameters_.spell(kernel_.inputs[load->input]->type.count())));
  }
  return conditions.empty() ? "true" : join(conditions, " && ");
}

void Emitter::store(const Store& store, const std::string& pointer) {
  const Dim local = localise(store.offset);
  const auto offset = vector_offset(local);
  if (store.once_per_row) {
    if (offset && variations_[store.value] == kByElement) {
      return line(fmt::format("store({}, {}, v{}, group.leads());", pointer, spell_local(*offset),
                              store.value));
    }
    return line(fmt::format("{}store({}, {}, {}, group.leads());", kLoops[of_rows_], pointer,
                            spell_local(local), element(store.value)));
  }
  if (!offset) {
    return line(fmt::format("EACH(k, ITEMS) EACH(e, V) store({}, {}, {}, {});", pointer,
                            spell_local(local), element(store.value), has_item_));
  }
  const Instruction& stored = kernel_.instructions[store.value];
  const bool saturates = stored.applies(ScalarOp::Saturate) && width_ >= 4;
  const std::string tile = tile_of(saturates ? stored.operands[0] : store.value);
  line(fmt::format("EACH(k, ITEMS) store{}({}, {}, {}[k], {});", saturates ? "_saturated" : "",
                   pointer, spell_local(*offset), tile, has_item_));
}

std::string Emitter::element(int value) const {
  return fmt::format("v{}{}", value, kSubscripts[variations_[value]]);
}

std::string Emitter::tile_of(int value) {
  if (variations_[value] == (kByItem | kByElement)) return fmt::format("v{}", value);
  std::string name = fmt::format("spread{}", spare_names_++);
  line(fmt::format("{} {}[ITEMS][V];", register_type(kernel_.instructions[value].dtype), name));
  line(fmt::format("EACH(k, ITEMS) EACH(e, V) {}[k][e] = {};", name, element(value)));
  return name;
}

Dim Emitter::localise(const Dim& dim) const {
  return expand_remainders(dim.substitute(
      [&](const AtomPtr& atom) -> std::optional<Dim> {
        const auto found = std::ranges::find(variables_, Dim(atom));
        if (found == variables_.end()) return std::nullopt;
        return localised_[found - variables_.begin()];
      },
      Dim::Interned::Skip));
}

Dim Emitter::local_expression(const Instruction& instruction) const {
  const Dim local = instruction.expression() ? localise(*instruction.expression()) : 0;
  // Dividing keeps the sign, and shows when a whole vector is on one side of a boundary.
  const bool is_one_test = instruction.as<Test>() && local.mentions(element_) &&
                           !floor_div(local, width_).mentions(element_);
  return is_one_test ? local.substitute(element_, 0) : local;
}

std::optional<Dim> Emitter::vector_offset(const Dim& local) const {
  Dim first = local - element_;
  const auto varies_in_vector = [&](const Atom& atom) {
    return atom.kind == Atom::Index &&
           (atom.id == kElement ||
            (atom.id >= kFirstLookup && (variations_[atom.id - kFirstLookup] & kByElement) != 0));
  };
  if (width_ == 1 || first.mentions(varies_in_vector, Dim::Interned::Skip) ||
      !exact_div(first, width_))
    return std::nullopt;
  return first;
}

std::string Emitter::spell_local(const Dim& local) const {
  return parameters_.spell(local, [&](int id) -> std::string {
    if (id >= kFirstLookup) return element(id - kFirstLookup);
    return id == kRow       ? (map_ ? "tile.row(k)" : "group.row")
           : id == kVector  ? "tile.at(k)"
           : id == kElement ? "i64(e)"
                            : names_.at(id);
  });
}

void Emitter::line(const std::string& text) {
  code_ += std::string(2 * scopes_.size(), ' ') + text + "\n";
}

void Emitter::open(const std::string& heading) {
  line(heading + " {");
  scopes_.emplace_back();
}

void Emitter::close() {
  scopes_.pop_back();
  line("}");
}

}  // namespace kiln::cuda
