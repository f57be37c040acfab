#include "kernel/bundles.h"

#include <climits>
#include <map>
#include <utility>

#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::kernel {
namespace {

/// Keeps a launch's code, and its parameters, small.
constexpr int kMostKernels = 8, kMostInputs = 16;

class Bundling {
 public:
  Bundling(const Graph& graph, const std::vector<Group>& groups, const std::vector<Kernel>& kernels)
      : groups_(groups), kernels_(kernels), readers_(graph.size()), ending_at_(groups.size()) {
    for (int i = 0; i < std::ssize(groups); ++i) {
      for (const Layout& operand : groups[i].operands) readers_[operand.base->id].push_back(i);
      for (const Value input : kernels[i].inputs) readers_[input->id].push_back(i);
      ending_at_[i] = {i};
    }
    for (const Value output : graph.outputs) readers_[storage_of(output)->id].push_back(kCaller);
  }

  /// A head takes its first readers. A tail that reads two goes with the later.
  void attach_tails(const BundlingOptions& options) {
    for (int head = static_cast<int>(groups_.size()) - 1; head >= 0; --head) {
      if (!groups_[head].is_handwritten()) continue;
      const std::vector<int>& readers = readers_[groups_[head].root->id];
      int last = head;
      for (const int reader : readers) {
        if (reader == kCaller) break;
        const bool waits = can_join(last, reader);
        if (!(waits || can_come_early(head, last, reader)) ||
            !options.can_finish(groups_[head], kernels_[reader], readers.size() == 1))
          break;
        waits ? join_into(std::exchange(last, reader), reader) : bring_forward(last, reader);
      }
    }
  }

  /// A generated group that only makes a head's first operand waits for that head.
  void attach_prologues(const BundlingOptions& options) {
    for (int i = 0; i < std::ssize(groups_); ++i) {
      if (groups_[i].is_handwritten() || ending_at_[i].size() != 1 ||
          kernels_[i].stores.size() != 1)
        continue;
      const Value made = kernels_[i].stores[0].output;
      const std::vector<int>& readers = readers_[made->id];
      if (part_written_by(made) || readers.size() != 1 || readers[0] == kCaller) continue;
      const Group& head = groups_[readers[0]];
      if (head.operands.empty() || head.operands[0].base != made ||
          !options.can_begin(head, kernels_[i]))
        continue;
      prologues_[readers[0]] = i;
      ending_at_[i].clear();
    }
  }

  void join_neighbours() {
    int last = -1;
    for (int i = 0; i < std::ssize(groups_); ++i) {
      if (ending_at_[i].empty()) continue;
      if (last >= 0 && is_pointwise(ending_at_[last][0]) && can_join(last, i)) join_into(last, i);
      last = i;
    }
  }

  std::vector<Bundle> finish(const BundlingOptions& options) const {
    std::vector<Bundle> bundles;
    for (const std::vector<int>& numbers : ending_at_) {
      if (numbers.empty()) continue;
      Bundle bundle = describe(numbers);
      if (options.can_pair) take_leader(bundle, bundles, options);
      bundles.push_back(std::move(bundle));
    }
    return bundles;
  }

 private:
  static constexpr int kCaller = INT_MAX;

  bool is_pointwise(int i) const { return !groups_[i].is_handwritten() && !groups_[i].reduces; }

  bool has_room(int last, int next) const {
    const bool is_first_tail = !is_pointwise(last);
    return is_pointwise(next) && ending_at_[next].size() == 1 &&
           ending_at_[last].size() < kMostKernels &&
           (is_first_tail || kernels_[next].inputs.size() <= kMostInputs);
  }

  /// Whether the bundle that ends at `last` can wait for the group `next`, and run with it.
  bool can_join(int last, int next) const {
    const auto can_wait = [&](int i) {
      return !is_pointwise(i) || std::ranges::all_of(kernels_[i].stores, [&](const Store& store) {
        const std::vector<int>& readers = readers_[storage_of(store.output)->id];
        const auto reader = std::ranges::upper_bound(readers, i);
        return reader == readers.end() || *reader > next;
      });
    };
    return has_room(last, next) && std::ranges::all_of(ending_at_[last], can_wait);
  }

  /// Whether the group `next` needs nothing that is made after `head`.
  bool can_come_early(int head, int last, int next) const {
    const auto is_ready = [&](Value x) { return x == groups_[head].root || x->is<op::Input>(); };
    const Value root = groups_[next].root;
    const bool follows_a_fill = root->is<op::Fill>() && storage_of(root) != root;
    return has_room(last, next) && !follows_a_fill &&
           std::ranges::all_of(kernels_[next].inputs, is_ready);
  }

  void bring_forward(int last, int next) {
    ending_at_[last].push_back(next), ending_at_[next].clear();
  }

  void join_into(int last, int next) {
    ending_at_[next] = joined(std::exchange(ending_at_[last], {}), {next});
  }

  /// The bundle that only makes the first operand of `second` waits for it, if they can be a pair.
  void take_leader(Bundle& second, std::vector<Bundle>& earlier,
                   const BundlingOptions& options) const {
    constexpr size_t kFarthest = 4;
    if (!second.head || second.prologue || second.head->operands.empty()) return;
    const Value made = second.head->operands[0].base;
    if (made->is<op::Fill>() || readers_[made->id].size() != 1) return;
    const auto recent = earlier.end() - static_cast<int>(std::min(earlier.size(), kFarthest));
    const auto first = std::ranges::find(recent, earlier.end(), made, &Bundle::only_result);
    if (first == earlier.end() || first->prologue || first->leader ||
        !options.can_pair(*first, second))
      return;
    second.name = first->name + "_" + second.name;
    second.members = joined(first->members, second.members);
    second.leader = std::make_shared<Bundle>(std::move(*first));
    earlier.erase(first);
  }

  Bundle describe(const std::vector<int>& numbers) const {
    constexpr size_t kMostNames = 3;
    Bundle bundle;
    std::vector<std::string> names;
    if (const auto prologue = prologues_.find(numbers[0]); prologue != prologues_.end()) {
      bundle.prologue = &kernels_[prologue->second];
      bundle.members = groups_[prologue->second].members;
      names = {name_of(groups_[prologue->second])};
    }
    for (const int i : numbers) {
      if (names.size() < kMostNames) find_or_append(names, name_of(groups_[i]));
      bundle.members = joined(std::move(bundle.members), groups_[i].members);
      if (groups_[i].is_handwritten()) {
        bundle.head = &groups_[i], bundle.bias = &kernels_[i];
        bundle.stores_head =
            numbers.size() == 1 || readers_[groups_[i].root->id].size() >= numbers.size();
      } else {
        bundle.kernels.push_back(&kernels_[i]);
      }
    }
    bundle.name = join(names, bundle.head ? "_" : "_and_");
    return bundle;
  }

  const std::vector<Group>& groups_;
  const std::vector<Kernel>& kernels_;
  std::vector<std::vector<int>> readers_;    // Of each node, in order.
  std::vector<std::vector<int>> ending_at_;  // A bundle runs in the place of its last group.
  std::map<int, int> prologues_;             // By head.
};

}  // namespace

Value Bundle::only_result() const {
  if (!head) return nullptr;
  if (kernels.empty()) return head->root;
  const bool has_one = !stores_head && kernels.size() == 1 && kernels[0]->stores.size() == 1;
  return has_one ? kernels[0]->stores[0].output : nullptr;
}

std::vector<Bundle> find_bundles(const Graph& graph, const std::vector<Group>& groups,
                                 const std::vector<Kernel>& kernels,
                                 const BundlingOptions& options) {
  Bundling bundling(graph, groups, kernels);
  bundling.attach_tails(options);
  if (options.can_begin) bundling.attach_prologues(options);
  if (options.joins_neighbours) bundling.join_neighbours();
  return bundling.finish(options);
}

}  // namespace kiln::kernel
