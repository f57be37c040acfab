// The graph is first cut into groups (see grouping.h), each of which could be a launch. This file
// then attaches groups to the anchors that can run them, and joins the neighbours that are left.

#include "kernel/fusion.h"

#include <climits>
#include <map>
#include <utility>

#include "kernel/overflow.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::kernel {
namespace {

/// These keep a launch's code, and its parameters, small.
constexpr int kMostKernels = 8, kMostInputs = 16;

class Fuser {
 public:
  Fuser(const Graph& graph, const std::vector<Group>& groups, const std::vector<Kernel>& kernels,
        const FusionRules& rules)
      : groups_(groups),
        kernels_(kernels),
        rules_(rules),
        readers_(graph.size()),
        ending_at_(groups.size()) {
    for (int i = 0; i < std::ssize(groups); ++i) {
      if (const auto& anchor = groups[i].anchor) {
        for (const StridedView& operand : anchor->operands) readers_[operand.base->id].push_back(i);
      }
      for (const Value input : kernels[i].inputs) readers_[input->id].push_back(i);
      ending_at_[i] = {i};
    }
    for (const Value output : graph.outputs) readers_[storage_of(output)->id].push_back(kCaller);
  }

  std::vector<FusedOp> run() && {
    // Backwards, so that a kernel that reads two anchors goes with the later one.
    for (int i = static_cast<int>(groups_.size()) - 1; i >= 0; --i) attach_epilogues(i);
    for (int i = 0; i < std::ssize(groups_); ++i) attach_as_prologue(i);
    if (rules_.shares_launches) join_neighbours();
    std::vector<FusedOp> ops;
    for (const std::vector<int>& numbers : ending_at_) {
      if (numbers.empty()) continue;
      FusedOp op = describe(numbers);
      attach_producer(op, ops);
      ops.push_back(std::move(op));
    }
    return ops;
  }

 private:
  static constexpr int kCaller = INT_MAX;

  /// An anchor takes its first readers.
  void attach_epilogues(int i) {
    const auto& anchor = groups_[i].anchor;
    if (!anchor || anchor->node->has_extern_kernel()) return;
    const std::vector<int>& readers = readers_[anchor->node->id];
    int last = i;
    for (const int reader : readers) {
      if (reader == kCaller || !is_pointwise(reader)) break;
      const bool waits = can_join(last, reader);
      if (!waits && !can_come_early(i, last, reader)) break;
      const Kernel& kernel = kernels_[reader];
      const FusedEpilogue epilogue{&kernel, EpilogueMap::of(kernel, anchor->node)};
      if (!rules_.takes_epilogue(*anchor, epilogue, readers.size() == 1)) break;
      epilogues_[i].push_back(epilogue);
      waits ? join_into(std::exchange(last, reader), reader) : bring_forward(last, reader);
    }
  }

  /// A generated group that only makes an anchor's first operand waits for that anchor.
  void attach_as_prologue(int i) {
    if (groups_[i].anchor || ending_at_[i].size() != 1 || kernels_[i].stores.size() != 1) return;
    const Value made = kernels_[i].stores[0].output;
    const std::vector<int>& readers = readers_[made->id];
    if (part_written_by(made) || readers.size() != 1 || readers[0] == kCaller) return;
    const auto& anchor = groups_[readers[0]].anchor;
    if (!anchor || anchor->operands.empty() || anchor->operands[0].base != made ||
        !rules_.takes_prologue(*anchor, kernels_[i]))
      return;
    prologues_[readers[0]] = i;
    ending_at_[i].clear();
  }

  /// So does the op that only makes it, if the two can be a pair.
  void attach_producer(FusedOp& op, std::vector<FusedOp>& earlier) const {
    constexpr size_t kFarthest = 4;
    if (!op.anchor || op.prologue || op.anchor->operands.empty()) return;
    const Value made = op.anchor->operands[0].base;
    if (made->is<op::Fill>() || readers_[made->id].size() != 1) return;
    const auto recent = earlier.end() - static_cast<int>(std::min(earlier.size(), kFarthest));
    const auto producer = std::ranges::find(recent, earlier.end(), made, &FusedOp::only_result);
    if (producer == earlier.end() || producer->prologue || producer->producer ||
        !rules_.can_pair(*producer, op))
      return;
    op.name = producer->name + "_" + op.name;
    op.members = joined(producer->members, op.members);
    op.producer = std::make_shared<FusedOp>(std::move(*producer));
    earlier.erase(producer);
  }

  /// Horizontal fusion.
  void join_neighbours() {
    int last = -1;
    for (int i = 0; i < std::ssize(groups_); ++i) {
      if (ending_at_[i].empty()) continue;
      if (last >= 0 && are_alike(ending_at_[last][0], i) && can_join(last, i)) join_into(last, i);
      last = i;
    }
  }

  bool is_pointwise(int i) const { return !groups_[i].anchor && !groups_[i].reduces; }

  /// Both are pointwise, or both are reductions of short rows, such as the norms of Q and K.
  bool are_alike(int a, int b) const {
    const auto is_light = [&](int i) {
      return !groups_[i].anchor && groups_[i].reduces && rules_.is_light_reduction(kernels_[i]);
    };
    return (is_pointwise(a) && is_pointwise(b)) || (is_light(a) && is_light(b));
  }

  bool has_room(int last, int next) const {
    const bool is_first_epilogue = groups_[last].anchor.has_value();
    return ending_at_[next].size() == 1 && ending_at_[last].size() < kMostKernels &&
           (is_first_epilogue || kernels_[next].inputs.size() <= kMostInputs);
  }

  /// Whether the op that ends at `last` can wait for the group `next`, and run with it.
  bool can_join(int last, int next) const {
    const auto can_wait = [&](int i) {
      return groups_[i].anchor || std::ranges::all_of(kernels_[i].stores, [&](const Store& store) {
               const std::vector<int>& readers = readers_[storage_of(store.output)->id];
               const auto reader = std::ranges::upper_bound(readers, i);
               return reader == readers.end() || *reader > next;
             });
    };
    return has_room(last, next) && std::ranges::all_of(ending_at_[last], can_wait);
  }

  /// Whether the group `next` needs nothing that is made after `anchor`.
  bool can_come_early(int anchor, int last, int next) const {
    const auto is_ready = [&](Value x) { return x == groups_[anchor].root || x->is<op::Input>(); };
    const Value root = groups_[next].root;
    const bool follows_a_fill = root->is<op::Fill>() && storage_of(root) != root;
    return has_room(last, next) && !follows_a_fill &&
           std::ranges::all_of(kernels_[next].inputs, is_ready);
  }

  void bring_forward(int last, int next) {
    ending_at_[last].push_back(next);
    ending_at_[next].clear();
  }

  void join_into(int last, int next) {
    ending_at_[next] = joined(std::exchange(ending_at_[last], {}), {next});
  }

  FusedOp describe(const std::vector<int>& numbers) {
    constexpr size_t kMostNames = 3;
    const int first = numbers[0];
    FusedOp op;
    std::vector<int> all = numbers;
    if (const auto& anchor = groups_[first].anchor) {
      op.anchor = &*anchor;
      op.terms = &kernels_[first];
      op.epilogues = std::move(epilogues_[first]);
      op.stores_anchor =
          op.epilogues.empty() || readers_[anchor->node->id].size() > op.epilogues.size();
      if (const auto prologue = prologues_.find(first); prologue != prologues_.end()) {
        op.prologue = &kernels_[prologue->second];
        all.insert(all.begin(), prologue->second);
      }
    } else {
      op.kernels = mapped(numbers, [&](int i) { return &kernels_[i]; });
    }
    std::vector<std::string> names;
    for (const int i : all) {
      if (names.size() < kMostNames) find_or_append(names, name_of(groups_[i]));
      op.members = joined(std::move(op.members), groups_[i].members);
    }
    op.name = join(names, op.anchor ? "_" : "_and_");
    return op;
  }

  const std::vector<Group>& groups_;
  const std::vector<Kernel>& kernels_;
  const FusionRules& rules_;
  std::vector<std::vector<int>> readers_;    // The groups that read each node, in order.
  std::vector<std::vector<int>> ending_at_;  // An op runs in the place of its last group.
  // These two are by the anchor's group.
  std::map<int, std::vector<FusedEpilogue>> epilogues_;
  std::map<int, int> prologues_;
};

}  // namespace

Value FusedOp::only_result() const {
  if (!anchor) return nullptr;
  if (epilogues.empty()) return anchor->node;
  const std::vector<Store>& stores = epilogues[0].kernel->stores;
  return !stores_anchor && epilogues.size() == 1 && stores.size() == 1 ? stores[0].output : nullptr;
}

FusedGraph::FusedGraph(const Graph& graph, const FusionRules& rules)
    : partition_(partition(graph, rules)),
      kernels_(mapped(partition_.groups, [&](const Group& group) {
        return build_kernel(group, partition_.is_stored);
      })) {
  if (rules.checks_overflow) std::ranges::for_each(kernels_, add_overflow_checks);
  ops_ = Fuser(graph, partition_.groups, kernels_, rules).run();
}

}  // namespace kiln::kernel
