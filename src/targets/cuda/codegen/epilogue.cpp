#include "targets/cuda/codegen/epilogue.h"

#include "support/algorithm.h"
#include "targets/cuda/codegen/emitter.h"

namespace kiln::cuda {
namespace {

using namespace kernel;

constexpr int kMostItems = 8;

std::pair<Kernel, EpilogueMap> plain_store(Value result) {
  const Shape shape = {product(sublist(result->shape(), 0, result->rank() - 1)), result->dim(-1)};
  Kernel kernel{.columns = variables_over(shape), .inputs = {result}};
  const Dim offset = flatten(shape, kernel.columns);
  std::erase(kernel.columns, 0);
  kernel.instructions = {{Load{0, offset}, result->dtype()}};
  kernel.stores = {{result, 0, offset, false}};
  return {kernel, {0, kernel.columns, shape[0] == 1 ? 0U : 1U, 0, shape[1].offset()}};
}

/// Loads that do not depend on the accumulators are issued before the wait for those.
std::string epilogue_code(const Kernel& kernel, const EpilogueMap& map, int width,
                          Parameters& parameters) {
  const std::vector<int> stored = kernel.results();
  const auto is_accumulator = [&](int value) {
    return kernel.instructions[value].loads(map.input);
  };
  std::vector<int> early = kernel.needed_by(stored, false);
  std::erase_if(early, [&](int value) {
    return !kernel.instructions[value].as<Load>() ||
           std::ranges::any_of(kernel.needed_by({value}, false), is_accumulator);
  });
  Emitter out(kernel, parameters, width, map);
  out.compute(early);
  out.line("tile.wait();");
  out.compute(stored);
  for (size_t i = 0; i < kernel.stores.size(); ++i)
    out.store(kernel.stores[i], fmt::format("out{}", i));
  return out.code();
}

/// The start of an access, as far as a pointer can take it over and stay aligned.
int64_t start_of(const Dim& offset) {
  constexpr int kWidestVector = 16;
  const int64_t start = offset.offset() / kWidestVector * kWidestVector;
  return start > 0 && is_nonnegative(offset - start) ? start : 0;
}

/// Moves the starts of loads and stores into their pointers. Layers that read or fill neighbouring
/// parts of one tensor can then share their code.
void pass_starts_in(Kernel& kernel, int accumulators, Parameters& parameters) {
  const auto advance = [&](const std::string& pointer, Value tensor, int64_t elements) {
    const auto position = std::ranges::find(parameters.names, pointer) - parameters.names.begin();
    std::get<Address>(parameters.arguments[position]).offset += elements * size_of(tensor->dtype());
  };
  for (int i = 0; i < std::ssize(kernel.stores); ++i) {
    Store& store = kernel.stores[i];
    const int64_t start = start_of(store.offset);
    store.offset += -start;
    advance(fmt::format("out{}", i), store.output, start);
  }
  for (int i = 0; i < std::ssize(kernel.inputs); ++i) {
    const auto loads_it = [&](const Instruction& x) { return x.loads(i); };
    if (i == accumulators || std::ranges::count_if(kernel.instructions, loads_it) != 1) continue;
    Dim& offset = std::get<Load>(std::ranges::find_if(kernel.instructions, loads_it)->op).offset;
    const int64_t start = start_of(offset);
    offset += -start;
    advance(fmt::format("in{}", i), kernel.inputs[i], start);
  }
}

std::string lambda_of(std::string_view type, std::string_view name, const std::string& body) {
  return fmt::format(
      "[&](const {0}& {1}) {{\n  constexpr int ITEMS = {0}::ITEMS, V = {0}::V;\n{2}  }}", type,
      name, body);
}

}  // namespace

Epilogue::Epilogue(StepBuilder& b, const FusedOp& op)
    : result_(op.anchor->node), only_stores_(op.epilogues.empty()) {
  for (const auto& [kernel, map] : op.epilogues)
    parts_.push_back({*kernel, map.value(), b.connect(*kernel, result_).parameters});
  if (!op.stores_anchor) return;
  const auto [kernel, map] = plain_store(result_);
  parts_.push_back({kernel, map, b.connect(kernel, result_).parameters});
}

int64_t Epilogue::block() const {
  int64_t block = 1;
  for (const Part& part : parts_) block = std::lcm(block, part.map.block);
  return block;
}

std::optional<int64_t> Epilogue::pair_distance() const {
  int64_t common = 0;
  for (const Part& part : parts_) {
    const std::optional<int64_t>& own = part.map.pair_distance;
    if (own == 0) continue;
    if (!own || *own % 8 != 0 || (common != 0 && own != common)) return std::nullopt;
    common = *own;
  }
  return std::max<int64_t>(common, 8);
}

bool Epilogue::stores_unaligned_rows() const {
  return result_->is_matmul() && only_stores_ && result_->dim(-1).offset() > kWidestEpilogueBlock &&
         vector_width_of(result_) * size_of(result_->dtype()) < 16;
}

Value Epilogue::residual() const {
  for (const auto& [kernel, map, parameters] : parts_) {
    if (map.width != columns_of(result_)) continue;
    for (const Instruction& instruction : kernel.instructions) {
      const auto* load = instruction.as<Load>();
      if (load && load->input != map.input && instruction.guard == kNoGuard &&
          expand_remainders(load->offset) == position_of(map.variables))
        return kernel.inputs[load->input];
    }
  }
  return nullptr;
}

int Epilogue::effort() const {
  const auto is_large = [&](Value x) {
    return x != result_ && x->type.count() == result_->type.count();
  };
  const bool loads_much = std::ranges::any_of(
      parts_, [&](const Part& part) { return std::ranges::any_of(part.kernel.inputs, is_large); });
  if (waits_for_loads()) return kMostItems / most_items();
  if (stores_unaligned_rows()) return 3;
  // One that pairs two halves has half as many results to compute.
  const bool computes_much =
      parts() == 1 && std::ranges::any_of(parts_, has_costly_function, &Part::kernel);
  return loads_much || computes_much ? 2 : 1;
}

bool Epilogue::waits_for_loads() const {
  constexpr int kItemsToHideLatency = 4;
  const auto loads_by_row = [](const Part& part) {
    return std::ranges::any_of(part.kernel.instructions, [&](const Instruction& x) {
      const auto varies_with = [&](const Dim& row) { return x.expression()->mentions(row); };
      return x.as<Load>() && !x.loads(part.map.input) &&
             std::ranges::any_of(sublist(part.map.variables, 0, part.map.row_axes), varies_with);
    });
  };
  return std::ranges::any_of(parts_, loads_by_row) && most_items() < kItemsToHideLatency;
}

int Epilogue::vector_width() const {
  return stores_unaligned_rows() ? 16 / size_of(result_->dtype()) : vector_width_of(result_);
}

bool Epilogue::reads_bytes() const {
  return std::ranges::any_of(parts_, [](const Part& part) {
    return std::ranges::any_of(part.kernel.inputs, [](Value x) { return is_byte(x->dtype()); });
  });
}

int Epilogue::most_items() const {
  // The 16-bit words of loaded values that a thread can hold, beside a short or a long epilogue.
  constexpr int kWordsIfShort = 128, kWordsIfLong = 32, kUnalignedItems = 4;
  constexpr size_t kLongestShort = 16;
  if (stores_unaligned_rows()) return kUnalignedItems;
  return std::ranges::min(mapped(parts_, [&](const Part& part) {
    int words = 0;
    for (const Instruction& instruction : part.kernel.instructions) {
      // Tiny floats take registers to decode.
      if (instruction.as<Load>() || instruction.as<Lookup>())
        words += is_tiny(instruction.dtype) ? 3 : std::max(size_of(instruction.dtype) / 2, 1);
    }
    const int room = part.kernel.instructions.size() > kLongestShort ? kWordsIfLong : kWordsIfShort;
    return std::clamp(room / (std::max(words, 2) * vector_width()), 1, kMostItems);
  }));
}

std::string Epilogue::lambda(Parameters& parameters, int width) const {
  std::string body;
  if (width > 1 && stores_unaligned_rows()) {
    body = parameters.adopt(parts_[0].parameters, "  store_unaligned_rows(out0, fragment);\n");
    return lambda_of("Kernel::Fragment", "fragment", body);
  }
  for (Part part : parts_) {
    pass_starts_in(part.kernel, part.map.input, part.parameters);
    const std::string code = epilogue_code(part.kernel, part.map, width, parameters);
    body += fmt::format(
        "if (const Columns<Kernel::Fragment, {}, {}> tile{{fragment}}; tile.is_touched()) {}",
        part.map.first_column, part.map.width, parameters.adopt(part.parameters, code));
  }
  return lambda_of("Kernel::Fragment", "fragment", body);
}

bool has_costly_function(const Kernel& kernel) {
  return std::ranges::any_of(kernel.instructions, [](const Instruction& x) {
    return x.as<Apply>() && is_costly(x.as<Apply>()->function);
  });
}

bool can_stay_in_registers(const FusedOp& producer) {
  if (producer.epilogues.empty()) return true;
  const auto& [kernel, map] = producer.epilogues[0];
  const auto is_ready = [&](Value x) { return x == producer.anchor->node || x->is<op::Input>(); };
  return kernel->faults.empty() && std::ranges::all_of(kernel->inputs, is_ready) &&
         can_overwrite(*kernel, kernel->stores[0], map.value().input);
}

std::string lambda_between(StepBuilder& b, const FusedOp& producer, int width,
                           Parameters& parameters) {
  const Value result = producer.anchor->node;
  const auto [kernel, map] =
      producer.epilogues.empty()
          ? plain_store(result)
          : std::pair(*producer.epilogues[0].kernel, producer.epilogues[0].map.value());
  const int stored = kernel.stores[0].value;
  Emitter out(kernel, parameters, width, map);
  out.compute({stored});
  out.line(fmt::format("EACH(k, ITEMS) tile.write({}[k], k);", out.tile_of(stored)));
  return operand_lambda(parameters.adopt(b.inputs_of(kernel, result), out.code()));
}

std::string operand_lambda(const std::string& block) {
  return lambda_of("Kernel::OperandFragment", "tile", block);
}

}  // namespace kiln::cuda
