// A generated kernel runs in phases. Each phase but the last feeds the reductions whose operands
// are ready, and the last one stores.

#include "targets/cuda/codegen/generated.h"

#include "ir/evaluate.h"
#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/emitter.h"
#include "targets/cuda/codegen/schedule.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

using namespace kernel;

/// The largest total is that of Moments.
constexpr int kTotalBytes = 16;

/// The reductions of each phase.
std::vector<std::vector<int>> find_phases(const Kernel& kernel) {
  std::vector<std::vector<int>> phases;
  std::vector<size_t> ready_after(kernel.instructions.size());
  for (const int value : kernel.needed_by(kernel.results(), true)) {
    size_t& phase = ready_after[value];
    for (const int dependency : kernel.instructions[value].dependencies())
      phase = std::max(phase, ready_after[dependency]);
    if (!kernel.instructions[value].is_reduction()) continue;
    phases.resize(std::max(phases.size(), phase + 1));
    phases[phase++].push_back(value);
  }
  return phases;
}

/// What a reduction starts from.
std::string empty_total(const Instruction& instruction) {
  const auto* reduce = instruction.as<Reduction>();
  if (!reduce) return fmt::format("Moments<{}>{{}}", register_type(instruction.dtype));
  const Reducer reducer = reduce->reducer;
  const bool needs_room =
      reducer == Reducer::Mean && is_integer(instruction.dtype) && size_of(instruction.dtype) < 8;
  const DType dtype = needs_room ? DType::I64 : widened(instruction.dtype);
  const Tensor start = reducer == Reducer::Min || reducer == Reducer::Max
                           ? extreme_of(dtype, reducer == Reducer::Min)
                           : Tensor::of<int64_t>(dtype, {}, {reducer == Reducer::Product});
  return fmt::format("Fold<{0}, op::{1}<{0}>>{{{2}}}", register_type(dtype),
                     traits_of(function_of(reducer)).name, spell_number(start));
}

std::string finish_total(const Instruction& instruction, const std::string& total,
                         std::string_view count) {
  if (const auto* moments = instruction.as<Moments>()) {
    return fmt::format("{}.finish({}, {})", total, count,
                       spell_number(instruction.dtype, moments->epsilon));
  }
  if (instruction.as<Reduction>()->reducer != Reducer::Mean) return total + ".value";
  return fmt::format("{0}(op::div<decltype({1}.value)>({1}.value, {2}))",
                     register_type(instruction.dtype), total, count);
}

/// The body of one launch.
class KernelBody {
 public:
  /// `place` is the call that gives a thread its ThreadGroup.
  KernelBody(const Kernel& kernel, const Schedule& schedule, Parameters& parameters,
             std::string_view place)
      : kernel_(kernel),
        schedule_(schedule),
        parameters_(parameters),
        out_(kernel, parameters, schedule.order) {
    const bool keeps_spare_groups = schedule.interleaved > 1;
    out_.line(
        fmt::format("constexpr int ITEMS = {}, V = {};", schedule.items, schedule.order.width));
    out_.line(fmt::format(
        "const auto group = ThreadGroup<{}, {}, ITEMS, {}>::{}{};", schedule.threads,
        schedule.group_size, schedule.interleaved, place,
        keeps_spare_groups ? fmt::format(".within({})", parameters_.spell(schedule.rows)) : ""));
    if (schedule.loads_early) {
      load_early();
      return;
    }
    out_.line("await_previous_kernel();");
    if (schedule.threads > schedule.group_size && !keeps_spare_groups)
      out_.line(fmt::format("if (group.row >= {}) return;", parameters_.spell(schedule.rows)));
    out_.line(fmt::format("const i64 vectors = {};", parameters_.spell(schedule.vectors)));
    out_.line(fmt::format("const i64 parts = {};", parameters_.spell(schedule.parts)));
    if (loops()) {
      out_.line(fmt::format("const i64 chunks = {};", parameters_.spell(schedule.chunks())));
    } else {
      out_.line(fmt::format("const auto tile = group.tile{}(group.part, vectors);",
                            schedule.has_32_bit_indices ? "<u32>" : ""));
    }
  }

  void accumulate(const std::vector<int>& reductions) {
    for (const int value : reductions) declare(value);
    const auto operand = [&](int value) { return kernel_.instructions[value].operands[0]; };
    over_tiles(mapped(reductions, operand), [&] {
      for (const int value : reductions)
        out_.line(fmt::format("total{}.add({}, tile);", value, out_.tile_of(operand(value))));
    });
  }

  void combine(int value) {
    out_.line(fmt::format("group.all_reduce(total{});", value));
    finish(value);
  }
  void save(int value) { out_.line(fmt::format("group.save(total{0}, totals{0}, parts);", value)); }

  void restore(int value) {
    declare(value);
    out_.line(fmt::format("group.restore(total{0}, totals{0}, parts);", value));
    finish(value);
  }

  void store() {
    const auto store_all = [&](bool once_per_row) {
      for (size_t i = 0; i < kernel_.stores.size(); ++i) {
        if (kernel_.stores[i].once_per_row == once_per_row)
          out_.store(kernel_.stores[i], fmt::format("out{}", i));
      }
    };
    out_.compute_for_row(kernel_.results());
    if (!std::ranges::all_of(kernel_.stores, &Store::once_per_row))
      over_tiles(kernel_.results(), [&] { store_all(false); });
    store_all(true);
  }

  const std::string& code() const { return out_.code(); }

 private:
  /// Weights would otherwise be asked for only after the barriers of a reduction.
  void load_early() {
    out_.line(fmt::format("const i64 vectors = {};", parameters_.spell(schedule_.vectors)));
    out_.line("const auto tile = group.tile(0, vectors);");
    std::vector<int> weights = kernel_.needed_by(kernel_.results(), true);
    std::erase_if(weights, [&](int value) {
      const Instruction& instruction = kernel_.instructions[value];
      const auto* load = instruction.as<Load>();
      return !load || !kernel_.inputs[load->input]->is<op::Input>() ||
             !instruction.dependencies().empty();
    });
    out_.compute(weights);
    out_.line("await_previous_kernel();");
  }

  bool loops() const {
    return schedule_.kind == Schedule::Streamed || schedule_.kind == Schedule::Split;
  }

  void over_tiles(const std::vector<int>& values, const std::function<void()>& use) {
    if (loops()) {
      out_.compute_for_row(values);
      // In a short loop that is unrolled, each turn keeps only its own part of a Concat.
      constexpr int kMostUnrolled = 4;
      out_.open(schedule_.interleaved > 1 && schedule_.parts == 1 &&
                        is_fixed(schedule_.chunks(), kMostUnrolled)
                    ? "UNROLL for (i64 chunk = 0; chunk < chunks; ++chunk)"
                    : "NO_UNROLL for (i64 chunk = chunks * group.part / parts, "
                      "end = chunks * (group.part + 1) / parts; chunk < end; ++chunk)");
      out_.line("const auto tile = group.tile(chunk, vectors);");
    }
    out_.compute(values);
    use();
    if (loops()) out_.close();
  }

  void declare(int value) {
    const std::string total = empty_total(kernel_.instructions[value]);
    out_.line(fmt::format("auto total{} = {};", value,
                          schedule_.order.spans_rows ? "for_each_row<V>(" + total + ")" : total));
  }

  void finish(int value) {
    const bool spans_rows = schedule_.order.spans_rows;
    out_.define(value, finish_total(kernel_.instructions[value],
                                    fmt::format("total{}{}", value, spans_rows ? ".of_row[e]" : ""),
                                    spans_rows ? "vectors" : "vectors * V"));
  }

  const Kernel& kernel_;
  const Schedule& schedule_;
  Parameters& parameters_;
  Emitter out_;
};

std::string all_phases(const Kernel& kernel, const Schedule& schedule, Parameters& parameters,
                       std::string_view place) {
  KernelBody body(kernel, schedule, parameters, place);
  for (const std::vector<int>& phase : find_phases(kernel)) {
    body.accumulate(phase);
    for (const int value : phase) body.combine(value);
  }
  body.store();
  return body.code();
}

/// Unless it is told that one block will do, ptxas spills a little of a long index to fit one more.
Entry entry_for(const Schedule& schedule, const Gpu& gpu, std::string name, std::string body,
                const Dim& blocks) {
  const bool is_tight = schedule.kind == Schedule::Pointwise ||
                        (gpu.features.spills_sooner && schedule.threads > 256);
  return {.name = std::move(name),
          .body = std::move(body),
          .blocks = blocks,
          .threads = schedule.threads,
          .blocks_per_sm = is_tight ? 1 : 0};
}

/// Where only the device knows how many blocks there are, a few waves of CTAs share them in a
/// grid-stride loop. A grid for the bound would spend longer on idle CTAs than on the work. The
/// body finds its block's number in `block`.
Entry with_grid_stride(Entry entry, const std::string& backwards, const Gpu& gpu,
                       Parameters& parameters) {
  constexpr int kMostThreadsPerSm = 4096;
  entry.body =
      fmt::format("  for_each_block([&] {{ return {}; }}, {}, [&](u32 block) {{\n{}  }});\n",
                  parameters.spell(entry.blocks), backwards, entry.body);
  entry.blocks = minimum(entry.blocks, kMostThreadsPerSm / entry.threads * gpu.sms);
  return entry;
}

/// These two are for any schedule but Split. The second is the call that places a thread.
Dim blocks_of(const Schedule& schedule) {
  return schedule.kind == Schedule::Pointwise ? schedule.chunks() : schedule.blocks_per_part();
}
std::string place_in(const Schedule& schedule, std::string_view block) {
  return fmt::format("in_block({}{})", schedule.kind == Schedule::Pointwise ? "0, " : "", block);
}

Entry single_entry(StepBuilder& b, const Kernel& kernel, const Schedule& schedule,
                   Parameters& parameters) {
  const Dim blocks = blocks_of(schedule);
  const std::string backwards = b.add_direction(parameters);
  const std::string block =
      is_on_device(blocks) ? "block" : fmt::format("serpentine_block_index({})", backwards);
  const std::string place = place_in(schedule, block);
  const Entry entry = entry_for(schedule, b.gpu(), b.step.name + "_kernel",
                                all_phases(kernel, schedule, parameters, place), blocks);
  return is_on_device(blocks) ? with_grid_stride(entry, backwards, b.gpu(), parameters) : entry;
}

std::vector<Entry> split_entries(StepBuilder& b, const Kernel& kernel, const Schedule& schedule,
                                 Parameters& parameters) {
  const auto phases = find_phases(kernel);
  const Dim totals = product(extents_of(kernel.rows)) * schedule.parts;
  for (const std::vector<int>& phase : phases) {
    for (const int value : phase) {
      parameters.add("void*", fmt::format("totals{}", value), b.temporary(totals * kTotalBytes));
    }
  }
  std::vector<Entry> entries;
  for (size_t phase = 0; phase <= phases.size(); ++phase) {
    const bool is_last = phase == phases.size();
    KernelBody body(
        kernel, schedule, parameters,
        fmt::format("on_part({}, {})", parameters.spell(schedule.rows), phase % 2 == 1));
    for (size_t earlier = 0; earlier < phase; ++earlier) {
      for (const int value : phases[earlier]) body.restore(value);
    }
    if (is_last) {
      body.store();
    } else {
      body.accumulate(phases[phase]);
      for (const int value : phases[phase]) body.save(value);
    }
    const bool visits_columns =
        !is_last || !std::ranges::all_of(kernel.stores, &Store::once_per_row);
    entries.push_back(
        entry_for(schedule, b.gpu(), fmt::format("{}_phase{}", b.step.name, phase), body.code(),
                  schedule.blocks_per_part() * (visits_columns ? schedule.parts : 1)));
  }
  return entries;
}

std::vector<Call> launches_for(StepBuilder& b, Connected part, const Schedule& schedule) {
  const std::vector<Entry> entries =
      schedule.kind == Schedule::Split
          ? split_entries(b, *part.kernel, schedule, part.parameters)
          : std::vector{single_entry(b, *part.kernel, schedule, part.parameters)};
  return b.launch_all("", part.parameters, entries);
}

Dim bytes_moved_by(const Kernel& kernel) {
  return sum_of(
      joined(mapped(kernel.inputs, [](Value input) { return input->type.bytes(); }),
             mapped(kernel.stores, [](const Store& x) { return x.output->type.bytes(); })));
}

/// Each part has its schedule, and a range of the blocks.
Call launch_side_by_side(StepBuilder& b, const std::vector<Connected>& parts,
                         const std::vector<Schedule>& schedules) {
  Parameters parameters;
  std::vector<std::string> branches;
  Dim blocks;
  const bool has_loop = std::ranges::any_of(
      schedules, [](const Schedule& schedule) { return is_on_device(blocks_of(schedule)); });
  const std::string_view block = has_loop ? "block" : "block_index()";
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string own = fmt::format("{} - ({})", block, parameters.spell(blocks));
    const std::string code =
        all_phases(*parts[i].kernel, schedules[i], parameters, place_in(schedules[i], own));
    blocks += blocks_of(schedules[i]);
    const std::string end = parameters.spell(blocks);
    branches.push_back(
        fmt::format("if ({} < {}) {}", block, end, parameters.adopt(parts[i].parameters, code)));
  }
  Entry entry =
      entry_for(schedules[0], b.gpu(), b.step.name + "_kernel", join(branches, "else "), blocks);
  if (has_loop) entry = with_grid_stride(entry, "false", b.gpu(), parameters);
  return b.launch_all("", parameters, {entry})[0];
}

/// Reductions that share a launch may have a schedule for many rows too. Its guard is only about
/// speed, so that of the largest part stands for all.
Variants variants_together(StepBuilder& b, const std::vector<Connected>& parts, const Dim& time) {
  const Variant general{"together", {}, time, {launch_together(b, parts)}};
  if (!parts[0].kernel->reduces) return {general};
  const auto for_many_rows =
      mapped(parts, [&](const Connected& x) { return schedules_for(*x.kernel, b.gpu())[0]; });
  const Guards guards = std::ranges::max(for_many_rows, {}, [](const Schedule& x) {
                          return x.rows.with_every_symbol_at(1);
                        }).guards;
  if (guards.empty()) return {general};
  return {{"together_many", guards, time, {launch_side_by_side(b, parts, for_many_rows)}}, general};
}

}  // namespace

Call launch_together(StepBuilder& b, const std::vector<Connected>& parts) {
  return launch_side_by_side(b, parts, mapped(parts, [&](const Connected& x) {
                               return schedules_for(*x.kernel, b.gpu()).back();
                             }));
}

bool holds_its_rows_in_warps(const Kernel& kernel, const Gpu& gpu) {
  constexpr int kWarp = 32;
  return holds_its_rows(kernel, gpu) && schedules_for(kernel, gpu).back().group_size <= kWarp;
}

bool holds_its_rows(const Kernel& kernel, const Gpu& gpu) {
  const Schedule general = schedules_for(kernel, gpu).back();
  return general.kind == Schedule::Resident && !general.order.spans_rows;
}

Variants variants_of(StepBuilder& b, const Connected& part) {
  const auto rounds = static_cast<int>(find_phases(*part.kernel).size());
  const Dim bytes = bytes_moved_by(*part.kernel);
  return mapped(schedules_for(*part.kernel, b.gpu()), [&](const Schedule& schedule) {
    return Variant{schedule.name(), schedule.guards, schedule.nanoseconds(rounds, bytes, b.gpu()),
                   launches_for(b, part, schedule)};
  });
}

std::string code_for_row(const Kernel& kernel, int threads, const Gpu& gpu,
                         Parameters& parameters) {
  Schedule schedule = schedules_for(kernel, gpu).back();
  schedule.group_size = schedule.threads = threads;
  schedule.items = static_cast<int>(ceil_div(schedule.vectors, threads).offset());
  schedule.loads_early = true;
  return all_phases(kernel, schedule, parameters, "in_block(row)");
}

bool is_made_in_runs(const Kernel& kernel, int64_t length) {
  const Traversal order = Traversal::of(kernel);
  return !kernel.reduces && length > 0 && order.columns == kernel.columns && order.strip == 0 &&
         expand_remainders(kernel.stores[0].offset) == position_of(kernel.columns);
}

std::string code_for_run(const Kernel& kernel, int64_t length, int threads,
                         Parameters& parameters) {
  constexpr int kWidest = 4;  // The other kernel needs most of the registers.
  Traversal order = Traversal::of(kernel);
  order.width = static_cast<int>(std::gcd<int64_t>(std::min(order.width, kWidest), length));
  Emitter out(kernel, parameters, order);
  out.line(fmt::format("constexpr int ITEMS = 1, V = {}, VECTORS = {} / V;", order.width, length));
  out.compute_for_row(kernel.results());
  out.open(fmt::format("NO_UNROLL for (int i = thread_index(); i < VECTORS; i += {})", threads));
  out.line("const ThreadTile<1> tile = {i64(row) * VECTORS + i, i64(row + 1) * VECTORS};");
  out.compute(kernel.results());
  out.store(kernel.stores[0], "out0");
  out.close();
  return out.code();
}

Variants generated_variants(StepBuilder& b, const std::vector<const Kernel*>& kernels) {
  const auto parts = mapped(kernels, [&](const Kernel* kernel) { return b.connect(*kernel); });
  Dim bytes;
  for (const Kernel* kernel : kernels) {
    const auto shares_an_input = [&](const Kernel* other) {
      return other != kernel &&
             std::ranges::find_first_of(kernel->inputs, other->inputs) != kernel->inputs.end();
    };
    if (std::ranges::none_of(kernels, shares_an_input)) b.allow_overwriting(*kernel);
    bytes += bytes_moved_by(*kernel);
    if (kernel->reduces)
      b.step.visits += product(extents_of(joined(kernel->rows, kernel->columns)));
  }
  return parts.size() > 1 ? variants_together(b, parts, b.gpu().time_to_move(bytes))
                          : variants_of(b, parts[0]);
}

}  // namespace kiln::cuda
