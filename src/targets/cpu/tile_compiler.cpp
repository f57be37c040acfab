#include "targets/cpu/tile_compiler.h"

#include <map>
#include <utility>

#include "ir/evaluate.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "targets/cpu/activations.h"
#include "targets/cpu/elements.h"

namespace kiln::cpu {
namespace {

using namespace kernel;
using enum ScalarOp;

/// Whether it has one reduction, on which only the stores of whole rows depend. The others can then
/// be made in the same pass, as where an activation is stored beside its mean.
bool stores_in_its_phase(const Kernel& kernel) {
  const auto reductions_of = [&](const std::vector<int>& roots) {
    std::vector<int> needed = kernel.needed_by(roots, true);
    std::erase_if(needed, [&](int id) { return !kernel.instructions[id].is_reduction(); });
    return needed;
  };
  const std::vector<int> all = reductions_of(kernel.results());
  return all.size() == 1 && kernel.instructions[all[0]].as<Reduction>() &&
         std::ranges::all_of(kernel.stores, [&](const Store& store) {
           return store.once_per_row || reductions_of({store.value}).empty();
         });
}

std::vector<int> count_uses(const Kernel& kernel) {
  std::vector<int> uses(kernel.instructions.size());
  for (const int id : kernel.needed_by(kernel.results(), true)) {
    for (const int operand : kernel.instructions[id].dependencies()) ++uses[operand];
  }
  for (const auto& ids : {kernel.results(), kernel.must_be_finite, kernel.must_fit_half}) {
    for (const int id : ids) ++uses[id];
  }
  return uses;
}

/// Compiles each value when it is first needed. A reduction then gets a phase of its own, which
/// computes its operand anew, unless a tile holds whole rows and so still has the values.
class TileCompiler : public TileBuilder {
 public:
  TileCompiler(const Kernel& kernel, const Wiring& wiring, const TileLayout& tiling)
      : TileBuilder(tiling), kernel_(kernel), wiring_(wiring), uses_(count_uses(kernel)) {}

  /// Puts what `body` compiles into a list that shares only totals and `kept_` with any other.
  template <class Body>
  void compile_into(Operations& list, const Body& body) {
    Operations* const outer = std::exchange(out, &list);
    Known known = std::exchange(known_, {kept_});
    body();
    out = outer;
    known_ = std::move(known);
    known_.values.insert(kept_.begin(), kept_.end());
  }

  void compile_stores(bool once_per_row) {
    std::vector<std::tuple<Access, Register, Converter>> stores;
    for (size_t i = 0; i < kernel_.stores.size(); ++i) {
      const Store& each = kernel_.stores[i];
      if (each.once_per_row != once_per_row) continue;
      const Instruction& stored = kernel_.instructions[each.value];
      const Access to = access(wiring_.outputs[i], each.output->dtype(), each.offset);
      if (is_direct(each)) return store(to, chain_of(each.value));
      const Register x = value(stored.applies(Saturate) ? stored.operands[0] : each.value);
      stores.emplace_back(
          to, x, stored.applies(Saturate) ? saturator(to.dtype) : converter(x.dtype, to.dtype));
    }
    // They come last, as they may overwrite an input.
    for (const auto& [to, x, put] : stores) store(to, x, put);
  }

  Register value(int id) {
    if (const auto found = known_.values.find(id); found != known_.values.end())
      return found->second;
    const Instruction& instruction = kernel_.instructions[id];
    const Register result =
        std::visit([&](const auto& op) { return compile(op, instruction, id); }, instruction.op);
    if (contains(kernel_.must_be_finite, id)) check_overflow(result, false);
    if (contains(kernel_.must_fit_half, id)) check_overflow(result, true);
    return known_.values[id] = result;
  }

 private:
  struct Known {
    std::map<int, Register> values;
    std::map<int, std::optional<Register>> guards;
    std::vector<std::pair<Dim, Register>> integers;
  };

  Register compile(const Literal& op, const Instruction& in, int) {
    return number(held_as(in.dtype), op.value);
  }
  Register compile(const Index& op, const Instruction& in, int) {
    return cast(integer(op.value), in.dtype);
  }
  Register compile(const Test& op, const Instruction&, int) {
    return apply(LessEqual, {integer(0), integer(op.value)});
  }

  Register compile(const Load&, const Instruction& in, int) { return fetch(in, held_as(in.dtype)); }

  /// A Load or a Saturate, in the type that its reader wants.
  Register fetch(const Instruction& in, DType held) {
    const auto* op = in.as<Load>();
    if (!op) return saturate(value(in.operands[0]), in.dtype, held);
    return load(access(wiring_.inputs[op->input], in.dtype, op->offset), guard(in.guard), held);
  }

  /// Nothing, where it is always true. A lookup throws on a bad index, so the part of a guard that
  /// tests its result needs only that it has run.
  std::optional<Register> guard(int id) {
    if (id == kNoGuard) return std::nullopt;
    const Instruction& in = kernel_.instructions[id];
    if (in.applies(LessEqual) && kernel_.instructions[in.operands[1]].as<Lookup>()) {
      value(in.operands[1]);
      return std::nullopt;
    }
    if (!in.applies(And)) return value(id);
    if (!known_.guards.contains(id)) {
      const auto a = guard(in.operands[0]);
      const auto b = guard(in.operands[1]);
      known_.guards[id] = a && b ? apply(And, {*a, *b}) : a ? a : b;
    }
    return known_.guards[id];
  }

  Register compile(const Apply& op, const Instruction& in, int) {
    if (op.function == Saturate) return fetch(in, held_as(in.dtype));
    // 8-bit integers and their sums go straight to float32, as int64 has no vectors here.
    const Instruction& first = kernel_.instructions[in.operands[0]];
    if (op.function == Cast && in.dtype == DType::F32 && is_integer(first.dtype) &&
        (first.as<Load>() || first.applies(Saturate)))
      return fetch(first, DType::F32);
    if (const auto chain = extend_chain(in)) return finish(*chain);
    const auto operands = mapped(in.operands, [&](int operand) { return value(operand); });
    if (op.function == Cast) return cast(operands[0], in.dtype);
    if (op.function == Bitcast)
      return convert(operands[0], kernel_.instructions[in.operands[0]].dtype, in.dtype);
    const Register result = apply(op.function, operands);
    return is_integer(in.dtype) ? cast(result, in.dtype) : result;
  }

  /// Whether its last operation can write to memory. That may overwrite an input, which no other
  /// store may then need.
  bool is_direct(const Store& each) const {
    const auto is_beside = [&](const Store& x) { return x.once_per_row == each.once_per_row; };
    return std::ranges::count_if(kernel_.stores, is_beside) == 1 &&
           each.output->dtype() == DType::F32 &&
           kernel_.instructions[each.value].dtype == DType::F32 &&
           tiling_.lane != TileLayout::kNone &&
           stride_of(each.offset, tiling_.variables[tiling_.lane]) == 1;
  }

  /// A float32 value. If the caller accounts for all its uses, it can add to the work that makes
  /// it.
  Chain chain_of(int id, int own_uses = 1) {
    const bool is_private = uses_[id] == own_uses && !known_.values.contains(id);
    const auto chain = is_private ? extend_chain(kernel_.instructions[id]) : std::nullopt;
    return chain ? *chain : Chain{value(id)};
  }

  /// Nothing, unless a chain can end in this instruction.
  std::optional<Chain> extend_chain(const Instruction& in) {
    if (!is_float(in.dtype) || held_as(in.dtype) != DType::F32) return std::nullopt;
    if (in.as<Normalise>()) return normalised(in);
    if (!in.as<Apply>()) return std::nullopt;
    const ScalarOp function = in.as<Apply>()->function;
    if (const auto x = operand_of_silu(kernel_, in))
      return Chain{value(*x), {}, vector_kernels().silu};
    if (const auto found = as_hard_swish(kernel_, in)) {
      const Chain x = chain_of(found->operand, 2);
      if (x.first.by_lane) return link(found->gate, x);
    }
    if (const auto slope = slope_of_leaky_relu(kernel_, in)) {
      const Register x = value(in.operands[2]), factor = value(*slope);
      if (Chain::covers(x, factor)) return link(Select, {x}, {factor});
    }
    if (function == Gelu || function == GeluTanh || function == Sigmoid)
      return Chain{value(in.operands[0]), {}, grid_function(function, DType::F32)};
    if (!Chain::can_link(function)) return std::nullopt;
    const Chain left = chain_of(in.operands[0]);
    return link(function, left, chain_of(in.operands[1]));
  }

  Chain normalised(const Instruction& in) {
    const Register x = value(in.operands[0]);
    const Chain distance = link(Sub, {x}, {value(in.operands[1])});
    const std::vector<Register>& moments = totals_.at(in.operands[1]);
    return link(Mul, link(Sub, distance, {moments[1]}), {moments[2]});
  }

  Register compile(const Lookup& op, const Instruction& in, int) {
    if (op.fault == kNoFault) return value(in.operands[0]);
    const auto refuse = [origin = wiring_.origins[op.fault],
                         rule = kernel_.faults[op.fault].gather->as<op::Gather>()->rule](
                            int64_t index, int64_t extent) {
      reject("{}: {}", origin, index_error(rule, index, extent));
    };
    return lookup(value(in.operands[0]), size(op.extent), op.wraps, guard(in.guard), refuse);
  }

  Register compile(const Reduction& op, const Instruction& in, int id) {
    if (!totals_.contains(id)) {
      add_phase(id, [&](TileProgram::Phase& phase) {
        const Register total = fold(phase, function_of(op.reducer), value(in.operands[0]),
                                    neutral(op.reducer, in.dtype));
        out = &phase.finish;
        return std::vector{cast(op.reducer == Reducer::Mean ? mean(total) : total,
                                is_float(in.dtype) ? held_as(in.dtype) : in.dtype)};
      });
    }
    return totals_.at(id)[0];
  }

  /// Its totals are a first mean, what that misses, and the inverse deviation. Distances from the
  /// first mean are small, so their squares do not cancel.
  Register compile(const Moments& op, const Instruction& in, int id) {
    const DType held = held_as(in.dtype);
    if (totals_.contains(id)) return totals_.at(id)[0];
    const Register centre = compile(Reduction{Reducer::Mean}, in, id);
    add_phase(id, [&](TileProgram::Phase& phase) {
      const Register distance = apply(Sub, {value(in.operands[0]), centre}),
                     zero = number(DType::F64, 0);
      const Register sum = fold(phase, Add, distance, zero),
                     squares = fold(phase, Add, apply(Mul, {distance, distance}), zero);
      out = &phase.finish;
      const Register error = mean(sum),
                     variance = apply(
                         Max, {apply(Sub, {mean(squares), apply(Mul, {error, error})}), zero});
      return std::vector{
          centre, cast(error, held),
          cast(apply(Rsqrt, {apply(Add, {variance, number(DType::F64, op.epsilon)})}), held)};
    });
    return centre;
  }

  Register compile(const Normalise&, const Instruction& in, int) { return finish(normalised(in)); }

  template <class Body>
  void add_phase(int id, const Body& body) {
    TileProgram::Phase phase;
    compile_into(phase.each, [&] {
      totals_[id] = body(phase);
      out = &phase.each;
      if (stores_in_its_phase(kernel_)) compile_stores(false);
      if (tiling_.has_whole_rows) kept_.insert(known_.values.begin(), known_.values.end());
    });
    program.phases.push_back(std::move(phase));
  }

  Register mean(const Register& total) {
    return apply(Div, {total, cast(size(product(extents_of(kernel_.columns))), total.dtype)});
  }

  Register neutral(Reducer reducer, DType dtype) {
    if (reducer != Reducer::Min && reducer != Reducer::Max)
      return size(reducer == Reducer::Product ? 1 : 0);
    const Tensor extreme = extreme_of(dtype, reducer == Reducer::Min);
    return is_float(dtype) ? number(DType::F64, extreme.values<double>()[0])
                           : size(extreme.values<int64_t>()[0]);
  }

  Access access(const plan::Address& address, DType dtype, const Dim& offset) {
    const auto variable_at = [&](int position) {
      return position == TileLayout::kNone ? Dim() : tiling_.variables[position];
    };
    const Dim row = variable_at(tiling_.row), lane = variable_at(tiling_.lane);
    const Dim pitch = stride_of(offset, row), step = stride_of(offset, lane);
    Dim rest = offset - pitch * row - step * lane, by_lane;
    for (const Dim::Term& term : rest.terms()) {
      const auto varies = [&](const AtomPtr& factor) { return integer(Dim(factor)).by_lane; };
      if (std::ranges::any_of(term.factors, varies)) by_lane += Dim(term);
    }
    const Register start = integer(rest - by_lane), indices = integer(by_lane);
    return {address,
            dtype,
            start,
            indices,
            integer(pitch),
            integer(step),
            pitch != 0 || start.by_row || indices.by_row,
            step != 0 || indices.by_lane};
  }

  Register integer(const Dim& dim) {
    const auto found = std::ranges::find(known_.integers, dim, &std::pair<Dim, Register>::first);
    if (found != known_.integers.end()) return found->second;
    const Register result = !mentions_variable(dim) ? size(dim)
                            : dim.atom()            ? atom(*dim.atom())
                                                    : polynomial(dim);
    return known_.integers.emplace_back(dim, result).second;
  }

  Register atom(const Atom& x) {
    if (x.kind == Atom::Index) {
      if (x.id >= kFirstLookup) return value(x.id - kFirstLookup);
      const auto is_it = [&](const Dim& other) { return other.atom()->id == x.id; };
      return variable(static_cast<int>(std::ranges::find_if(tiling_.variables, is_it) -
                                       tiling_.variables.begin()));
    }
    const Register left = integer(x.left), right = integer(x.right);
    if (x.kind == Atom::Min || x.kind == Atom::Max)
      return apply(x.kind == Atom::Min ? Min : Max, {left, right});
    if (x.kind == Atom::Remainder) return apply(Mod, {left, right});
    const bool truncates_down = is_nonnegative(x.left) && is_nonnegative(x.right);
    return apply(Div,
                 {truncates_down ? left : apply(Sub, {left, apply(Mod, {left, right})}), right});
  }

  Register polynomial(const Dim& dim) {
    Dim fixed = dim.offset();
    std::vector<Register> terms;
    for (const Dim::Term& term : dim.terms()) {
      Dim coefficient = term.coefficient;
      std::vector<Register> factors;
      for (const AtomPtr& factor : term.factors)
        mentions_variable(Dim(factor)) ? factors.push_back(integer(Dim(factor)))
                                       : void(coefficient *= Dim(factor));
      if (factors.empty()) {
        fixed += coefficient;
        continue;
      }
      if (coefficient != 1) factors.push_back(integer(coefficient));
      terms.push_back(join_all(Mul, factors));
    }
    if (fixed != 0) terms.push_back(integer(fixed));
    return join_all(Add, terms);
  }

  /// Those that vary least come first, as they cost least.
  Register join_all(ScalarOp function, std::vector<Register> operands) {
    std::ranges::sort(operands, {},
                      [](const Register& x) { return std::pair(x.by_lane, x.by_row); });
    return std::accumulate(
        operands.begin() + 1, operands.end(), operands[0],
        [&](const Register& a, const Register& b) { return apply(function, {a, b}); });
  }

  const Kernel& kernel_;
  const Wiring& wiring_;
  const std::vector<int> uses_;
  Known known_;
  std::map<int, Register> kept_;  ///< What earlier phases have left in the tile.
  std::map<int, std::vector<Register>> totals_;
};

}  // namespace

TileProgram compile_tiles(const Kernel& kernel, const Wiring& wiring, const TileLayout& tiling) {
  TileCompiler compiler(kernel, wiring, tiling);
  if (!stores_in_its_phase(kernel))
    compiler.compile_into(compiler.program.stores, [&] { compiler.compile_stores(false); });
  compiler.compile_into(compiler.program.row_stores, [&] { compiler.compile_stores(true); });
  return std::move(compiler.program);
}

TileProgram compile_values(const Kernel& kernel, const Wiring& wiring, const TileLayout& tiling,
                           std::vector<Register>& results) {
  TileCompiler compiler(kernel, wiring, tiling);
  compiler.compile_into(compiler.program.stores, [&] {
    for (const Store& store : kernel.stores) results.push_back(compiler.value(store.value));
  });
  return std::move(compiler.program);
}

Kernel substituted(Kernel kernel, const Coordinates& variables, const Coordinates& replacements) {
  const auto replace = [&](Dim& dim) {
    dim = dim.substitute(
        [&](const AtomPtr& atom) {
          const size_t position = std::ranges::find(variables, Dim(atom)) - variables.begin();
          return position < variables.size() ? std::optional(replacements[position]) : std::nullopt;
        },
        Dim::Interned::Skip);
  };
  for (Instruction& instruction : kernel.instructions) {
    if (const Dim* expression = instruction.expression()) replace(const_cast<Dim&>(*expression));
  }
  for (Store& store : kernel.stores) replace(store.offset);
  return kernel;
}

Dim stride_of(const Dim& offset, const Dim& variable) {
  Dim stride;
  for (const Dim::Term& term : offset.terms()) {
    Dim coefficient = term.coefficient, varying = 1;
    for (const AtomPtr& factor : term.factors)
      (mentions_variable(Dim(factor)) ? varying : coefficient) *= Dim(factor);
    if (varying == variable) stride += coefficient;
  }
  return stride;
}

}  // namespace kiln::cpu
