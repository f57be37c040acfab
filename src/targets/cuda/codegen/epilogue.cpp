#include "targets/cuda/codegen/epilogue.h"

#include "support/algorithm.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

using namespace kernel;

constexpr int kWidestBlock = 256, kWidestVector = 16;

/// An attention's heads lie side by side.
Dim columns_of(Value sums) {
  return sums->is<op::Attention>() ? sums->dim(2) * sums->dim(3) : sums->dim(-1);
}

int vector_width_of(Value sums) {
  return static_cast<int>(
      std::gcd<int64_t>(std::min(16 / size_of(sums->dtype()), 8), sums->dim(-1).offset()));
}

Tail plain_store(Value sums) {
  const Shape shape = {product(sublist(sums->shape(), 0, sums->rank() - 1)), sums->dim(-1)};
  Kernel kernel{.columns = variables_over(shape), .inputs = {sums}};
  const Dim offset = flatten(shape, kernel.columns);
  std::erase(kernel.columns, 0);
  kernel.instructions = {{Load{0, offset}, sums->dtype()}};
  kernel.stores = {{sums, 0, offset, false}};
  return {kernel, {0, shape[0] == 1 ? 0U : 1U}, shape[1].offset()};
}

bool reads(const Instruction& instruction, int input) {
  return instruction.as<Load>() && instruction.as<Load>()->input == input;
}

/// Moves out of `variables` those that walk `offset` densely from the stride `span` up to `end`,
/// outermost first. Leaves in `span` how far they reach.
Coordinates take_dense(Coordinates& variables, const Dim& offset, Dim& span, const Dim& end) {
  const auto stride = [&](const Dim& x) {
    return offset.substitute(x, 1) - offset.substitute(x, 0);
  };
  Coordinates taken;
  while (span != end) {
    const auto next = std::ranges::find(variables, span, stride);
    if (next == variables.end()) break;
    span *= extent_of(*next).value();
    taken.insert(taken.begin(), *next);
    variables.erase(next);
  }
  return taken;
}

Dim position(const Coordinates& variables) { return flatten(extents_of(variables), variables); }

/// Whether `value` >= 0 wherever the guard holds.
bool guarantees(const Kernel& kernel, int guard, const Dim& value) {
  if (is_nonnegative(value)) return true;
  if (guard == kNoGuard) return false;
  const Instruction& condition = kernel.instructions[guard];
  if (const auto* test = condition.as<Test>()) return is_nonnegative(value - test->value);
  return condition.as<Apply>() && condition.as<Apply>()->function == ScalarOp::And &&
         std::ranges::any_of(condition.operands,
                             [&](int x) { return guarantees(kernel, x, value); });
}

/// Whether a tile can hold all that a visit reads, where `own` is the offset of its own sum. Sets
/// the parts and the block that it takes.
bool reads_nearby(Tail& tail, const Dim& own, Value sums) {
  const int64_t columns = columns_of(sums).offset(), first = tail.sums.first_column;
  const int unit = vector_width_of(sums);
  if (first < 0 || first + tail.width > columns || std::gcd(first, tail.width) % unit != 0)
    return false;
  tail.parts = 1, tail.block = 1, tail.reach = 0;
  for (const Instruction& load : tail.kernel.instructions) {
    if (!reads(load, tail.sums.input)) continue;
    const auto distance = (expand_remainders(*load.expression()) - own - first).constant();
    if (distance == 0) continue;
    if (!distance || *distance % unit != 0 || tail.width == 1) return false;
    const Dim &inner = tail.kernel.columns.back(), other = inner + *distance;
    if (first == 0 && distance == tail.width && 2 * tail.width == columns && tail.width % 8 == 0) {
      tail.parts = 2, tail.reach = tail.width;
      continue;
    }
    tail.block = extent_of(inner).value().offset();
    if (!guarantees(tail.kernel, load.guard, *distance < 0 ? other : tail.block - 1 - other))
      return false;
    const int64_t reach = std::abs(*distance);
    const bool is_paired =
        tail.block % (2 * reach) == 0 && (tail.reach == 0 || tail.reach == reach) &&
        guarantees(tail.kernel, load.guard, 2 * reach - 1 - (*distance < 0 ? inner : other));
    tail.reach = is_paired ? std::optional(reach) : std::nullopt;
  }
  return tail.block <= kWidestBlock && first % tail.block == 0;
}

std::string code_of(const Tail& tail, int vector_width) {
  const Kernel& kernel = tail.kernel;
  const std::vector<int> stored = kernel.results();
  const auto is_sum = [&](int value) { return reads(kernel.instructions[value], tail.sums.input); };
  std::vector<int> early = kernel.needed_by(stored, false);
  std::erase_if(early, [&](int value) {
    return !kernel.instructions[value].as<Load>() ||
           std::ranges::any_of(kernel.needed_by({value}, false), is_sum);
  });
  Emitter out(kernel, vector_width, tail.sums);
  out.compute(early);
  out.line("tile.await_sums();");
  out.compute(stored);
  for (size_t i = 0; i < kernel.stores.size(); ++i)
    out.store(kernel.stores[i], fmt::format("out{}", i));
  return out.code();
}

/// Moves the start of each store into its pointer, which stays aligned. Layers that fill
/// neighbouring parts of a concatenation can then share their code.
void pass_starts_in(Kernel& kernel, Parameters& parameters) {
  for (size_t i = 0; i < kernel.stores.size(); ++i) {
    Store& store = kernel.stores[i];
    const int64_t start = store.offset.offset() / kWidestVector * kWidestVector;
    if (start <= 0 || !is_nonnegative(store.offset - start)) continue;
    store.offset = store.offset - start;
    const auto place = std::ranges::find(parameters.names, fmt::format("out{}", i));
    std::get<plan::Address>(parameters.arguments[place - parameters.names.begin()]).offset +=
        start * size_of(store.output->dtype());
  }
}

}  // namespace

std::optional<Tail> Tail::of(const Kernel& kernel, Value sums) {
  const int input =
      static_cast<int>(std::ranges::find(kernel.inputs, sums) - kernel.inputs.begin());
  Shape offsets;
  for (const Instruction& load : kernel.instructions) {
    if (reads(load, input)) offsets.push_back(expand_remainders(*load.expression()));
  }
  Coordinates rest = kernel.columns;
  Dim width = 1, whole = columns_of(sums);
  const Coordinates across = take_dense(rest, offsets.at(0), width, columns_of(sums)),
                    down = take_dense(rest, offsets[0], whole, sums->type.count());
  Tail tail{kernel, {input, down.size()}, width.offset()};
  tail.kernel.columns = joined(down, across);
  // Otherwise neighbouring lanes would store far apart.
  const bool keeps_innermost =
      rest.empty() &&
      (kernel.columns.empty() || tail.kernel.columns.back() == kernel.columns.back());
  if (!keeps_innermost || !width.is_constant() || whole != sums->type.count()) return std::nullopt;

  const Dim own = position(down) * columns_of(sums) + position(across);
  for (const Dim& offset : offsets) {
    tail.sums.first_column = offset.offset();
    if (reads_nearby(tail, own, sums)) return tail;
  }
  return std::nullopt;
}

Epilogue::Epilogue(StepBuilder& b, const Bundle& bundle) : sums_(bundle.head->root) {
  for (const Kernel* kernel : bundle.kernels) {
    tails_.push_back(Tail::of(*kernel, sums_).value());
    connected_.push_back(b.connect(*kernel, sums_));
  }
  // Other blocks may still read an operand when one stores its results.
  Values operands = mapped(bundle.head->operands, std::mem_fn(&Layout::base));
  if (bundle.prologue) operands = joined(operands, bundle.prologue->inputs);
  if (bundle.leader)
    operands = joined(operands, mapped(bundle.leader->head->operands, std::mem_fn(&Layout::base)));
  const auto is_read_by_tail = [&](Value x) { return contains(bundle.kernels[0]->inputs, x); };
  if (bundle.kernels.size() == 1 && !bundle.stores_head &&
      std::ranges::none_of(operands, is_read_by_tail))
    b.allow_overwriting(*bundle.kernels[0]);
  if (!bundle.stores_head) return;
  tails_.push_back(plain_store(sums_));
  of_store_ = b.connect(tails_.back().kernel, sums_).parameters;
}

int64_t Epilogue::block() const {
  int64_t block = 1;
  for (const Tail& tail : tails_) block = std::lcm(block, tail.block);
  return block;
}

std::optional<int64_t> Epilogue::reach() const {
  int64_t common = 0;
  for (const Tail& tail : tails_) {
    if (tail.reach == 0) continue;
    if (!tail.reach || *tail.reach % 8 != 0 || (common != 0 && tail.reach != common))
      return std::nullopt;
    common = *tail.reach;
  }
  return std::max<int64_t>(common, 8);
}

bool Epilogue::is_skewed() const {
  return sums_->is<op::MatMul>() && connected_.empty() && sums_->dim(-1).offset() > kWidestBlock &&
         vector_width_of(sums_) * size_of(sums_->dtype()) < 16;
}

Value Epilogue::residual() const {
  for (const Tail& tail : tails_) {
    if (tail.width != columns_of(sums_)) continue;
    for (const Instruction& instruction : tail.kernel.instructions) {
      const auto* load = instruction.as<Load>();
      if (load && load->input != tail.sums.input && instruction.guard == kNoGuard &&
          expand_remainders(load->offset) == position(tail.kernel.columns))
        return tail.kernel.inputs[load->input];
    }
  }
  return nullptr;
}

int Epilogue::effort() const {
  const bool loads_much = std::ranges::any_of(tails_, [&](const Tail& tail) {
    const auto is_large = [&](Value x) {
      return x != sums_ && x->type.count() == sums_->type.count();
    };
    return std::ranges::any_of(tail.kernel.inputs, is_large);
  });
  return is_skewed() ? 3 : loads_much ? 2 : 1;
}

int Epilogue::vector_width() const {
  return is_skewed() ? 16 / size_of(sums_->dtype()) : vector_width_of(sums_);
}

bool Epilogue::reads_bytes() const {
  return std::ranges::any_of(tails_, [](const Tail& tail) {
    return std::ranges::any_of(tail.kernel.inputs, [](Value x) { return is_byte(x->dtype()); });
  });
}

int Epilogue::most_items() const {
  if (is_skewed()) return 4;
  return std::ranges::min(mapped(tails_, [&](const Tail& tail) {
    int words = 0;
    for (const Instruction& instruction : tail.kernel.instructions) {
      // Tiny floats take registers to decode.
      if (instruction.as<Load>() || instruction.as<Lookup>())
        words += is_tiny(instruction.dtype) ? 3 : std::max(size_of(instruction.dtype) / 2, 1);
    }
    const bool is_long = tail.kernel.instructions.size() > 16;
    return std::clamp((is_long ? 32 : 128) / (std::max(words, 2) * vector_width()), 1, 8);
  }));
}

std::string Epilogue::code(Parameters& parameters) const {
  if (is_skewed()) return parameters.adopt(of_store_, "  store_skewed(out0, chunk);\n");
  return code_of_tails(parameters, vector_width());
}

std::string Epilogue::code_of_tails(Parameters& parameters, int width) const {
  std::string code;
  for (size_t i = 0; i < tails_.size(); ++i) {
    Tail tail = tails_[i];
    Parameters own = i < connected_.size() ? connected_[i].parameters : of_store_;
    pass_starts_in(tail.kernel, own);
    code += fmt::format("if (const Columns<{}, {}> tile{{chunk}}; tile.is_touched()) {}",
                        tail.sums.first_column, tail.width,
                        parameters.adopt(own, code_of(tail, width)));
  }
  return code;
}

plan::KernelCall Epilogue::launch_apart(StepBuilder& b) const {
  std::vector<Connected> parts = connected_;
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i].parameters.add(fmt::format("const {}*", storage_type(sums_->dtype())),
                            fmt::format("in{}", tails_[i].sums.input), b.address_of(sums_));
  }
  return launch_together(b, parts);
}

bool can_hand_over(const Bundle& leader) {
  if (leader.kernels.empty()) return true;
  const Kernel& kernel = *leader.kernels[0];
  const Value sums = leader.head->root;
  const Tail tail = Tail::of(kernel, sums).value();
  const auto is_ready = [&](Value x) { return x == sums || x->is<op::Input>(); };
  return kernel.faults.empty() && std::ranges::all_of(kernel.inputs, is_ready) &&
         can_overwrite(kernel, kernel.stores[0], tail.sums.input);
}

std::string hand_over(StepBuilder& b, const Bundle& leader, int width, Parameters& parameters) {
  const Value sums = leader.head->root;
  const Tail tail =
      leader.kernels.empty() ? plain_store(sums) : Tail::of(*leader.kernels[0], sums).value();
  const int stored = tail.kernel.stores[0].value;
  Emitter out(tail.kernel, width, tail.sums);
  out.line(fmt::format("constexpr int ITEMS = Middle::ITEMS, V = {};", width));
  out.compute({stored});
  out.line(fmt::format("EACH(k, ITEMS) tile.write({}[k], k);", out.tile_of(stored)));
  return parameters.adopt(b.inputs_of(tail.kernel, sums), out.code());
}

}  // namespace kiln::cuda
