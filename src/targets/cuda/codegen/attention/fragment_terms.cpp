#include "targets/cuda/codegen/attention/fragment_terms.h"

#include <cmath>
#include <set>

#include "support/algorithm.h"
#include "targets/cuda/codegen/attention/term_axes.h"

namespace kiln::cuda {
namespace {

using kernel::Apply, kernel::Instruction, kernel::kFirstLookup, kernel::kNoGuard;

/// These take the places of the query and the key.
enum FragmentVariable : uint8_t { kUpperQuery = kKeyAxis + 1, kLowerQuery, kKeyBlock, kLane };

constexpr int kLanesOfRow = 4, kVectorBytes = 16;

bool is_compound(const Atom& atom) { return atom.has_index && atom.kind != Atom::Index; }

/// The terms of an offset that differ between a thread's scores by more than a constant.
Dim irregular_part(const Dim& offset) {
  const auto is_irregular = [](const AtomPtr& atom) {
    if (atom->kind == Atom::Index) return atom->id >= kFirstLookup;
    return Dim(atom).mentions(
        [](const Atom& x) { return x.kind == Atom::Index && x.id >= kKeyBlock; },
        Dim::Interned::Skip);
  };
  Dim part;
  for (const Dim::Term& term : offset.terms()) {
    if (std::ranges::any_of(term.factors, is_irregular)) part += Dim(term);
  }
  return part;
}

/// Copies each instruction for every score, and keeps the copies that differ.
class Unroller {
 public:
  Unroller(FragmentTerms& out, const kernel::Kernel& terms, const Shape& shape, int block_n)
      : out_(out),
        terms_(terms),
        queries_(shape[kQueryAxis]),
        keys_(shape[kKeyAxis]),
        key_(Dim::index(kKeyAxis, keys_)),
        alignment_(std::min(block_n, op::BlockMask::kBlock)),
        scores_(sequence(0, block_n / 2)),
        copies_(terms.instructions.size()),
        varies_by_key_(terms.instructions.size()),
        varies_by_query_(terms.instructions.size()) {
    block_ = Dim::index(kKeyBlock, ceil_div(keys_, alignment_));
    first_key_ = alignment_ * block_ + 2 * Dim::index(kLane, kLanesOfRow);
  }

  void run() && {
    out_.kernel.inputs = terms_.inputs;
    for (const int value : terms_.needed_by(terms_.results(), true)) {
      const Instruction& instruction = terms_.instructions[value];
      varies_by_key_[value] = depends_on(instruction, key_, varies_by_key_);
      varies_by_query_[value] =
          depends_on(instruction, Dim::index(kQueryAxis, queries_), varies_by_query_);
      first_to_share_ = static_cast<int>(out_.kernel.instructions.size());
      copies_[value] = instruction.as<kernel::Load>()
                           ? copy_load(value)
                           : mapped(scores_, [&](int score) { return copy(value, score); });
    }
    out_.kernel.must_be_finite = copies_of(terms_.must_be_finite);
    out_.kernel.must_fit_half = copies_of(terms_.must_fit_half);
    out_.scores = mapped(scores_, [&](int score) {
      return mapped(terms_.stores, [&](const kernel::Store& x) { return copies_[x.value][score]; });
    });
  }

 private:
  /// An element that a load is asked for, and the first score to ask, which has the least key.
  struct Request {
    Dim offset;
    int guard, score;
    std::optional<int> value;
  };

  static bool depends_on(const Instruction& instruction, const Dim& variable,
                         const std::vector<bool>& earlier) {
    const Dim* expression = instruction.expression();
    return (expression && variable != 0 && expression->mentions(variable)) ||
           std::ranges::any_of(instruction.dependencies(), [&](int x) { return earlier[x]; });
  }

  std::vector<int> copies_of(const std::vector<int>& values) const {
    std::vector<int> all;
    for (const int value : values) all = joined(std::move(all), copies_[value]);
    return all;
  }

  static int column_of(int score) { return score / 4 * 8 + score % 2; }

  Dim localise(const Dim& dim, int score) const {
    return dim.substitute(
        [&](const AtomPtr& atom) -> std::optional<Dim> {
          if (atom->kind != Atom::Index || atom->id < kQueryAxis) return std::nullopt;
          if (atom->id == kKeyAxis) return first_key_ + column_of(score);
          if (atom->id == kQueryAxis) return Dim::index(kUpperQuery + score / 2 % 2, queries_);
          return Dim::index(kFirstLookup + copies_[atom->id - kFirstLookup][score], atom->left);
        },
        Dim::Interned::Skip);
  }

  int guard_of(const Instruction& instruction, int score) const {
    return instruction.guard == kNoGuard ? kNoGuard : copies_[instruction.guard][score];
  }

  /// `guard`, and that the score's key is not past the end.
  int and_key_exists(int guard, int score) {
    const Dim key = first_key_ + column_of(score);
    if (is_less(key, keys_)) return guard;
    const int position = share({kernel::Index{key}, DType::I32});
    const int end = share({kernel::Index{keys_}, DType::I32});
    const int exists = share({Apply{ScalarOp::Less}, DType::Bool, {position, end}});
    return guard == kNoGuard ? exists : share({Apply{ScalarOp::And}, DType::Bool, {guard, exists}});
  }

  int copy(int value, int score) {
    const Instruction& original = terms_.instructions[value];
    Instruction next = original;
    for (int& operand : next.operands) operand = copies_[operand][score];
    next.guard = guard_of(original, score);
    if (const auto* index = original.as<kernel::Index>())
      next.op = kernel::Index{localise(index->value, score)};
    if (const auto* test = original.as<kernel::Test>())
      next.op = kernel::Test{localise(test->value, score)};
    // A key past the end must raise neither a fault nor the flag for overflow.
    const bool is_checked = original.as<kernel::Lookup>() ||
                            contains(terms_.must_be_finite, value) ||
                            contains(terms_.must_fit_half, value);
    if (is_checked && varies_by_key_[value]) next.guard = and_key_exists(next.guard, score);
    if (reads_only_positions(next))
      next.operands =
          mapped(next.operands, [&](int x) { return in_32_bits(position_at(x).value()); });
    if (const auto factor = reciprocal_for(original)) {
      next.op = Apply{ScalarOp::Mul};
      next.operands[1] = share({kernel::Literal{*factor}, next.dtype});
    }
    return share(next);
  }

  /// A bound on the magnitude of an expression in a fragment's variables. It is infinite if that,
  /// or any part of it, may not fit 32 bits.
  double magnitude_of(const Dim& dim) const {
    double sum = std::fabs(static_cast<double>(dim.offset()));
    for (const Dim::Term& term : dim.terms()) {
      if (term.factors.size() > 1) return HUGE_VAL;
      sum += std::fabs(static_cast<double>(term.coefficient)) * magnitude_of(*term.factors[0]);
    }
    return sum < 0x1p31 ? sum : HUGE_VAL;
  }

  double magnitude_of(const Atom& atom) const {
    constexpr auto kLongest = static_cast<double>(FragmentTerms::kLongestSequence);
    if (!atom.has_index) return HUGE_VAL;
    if (atom.kind == Atom::Index) {
      if (atom.left.is_constant()) return static_cast<double>(atom.left.offset());
      if (atom.id == kKeyBlock) return kLongest / alignment_;
      return atom.id == kUpperQuery || atom.id == kLowerQuery ? kLongest : HUGE_VAL;
    }
    // Of a negative number, the CUDA compiler's quotient is not the floor.
    const bool is_natural = is_nonnegative(atom.left) && is_less(0, atom.right);
    if (atom.kind != Atom::Min && atom.kind != Atom::Max && !is_natural) return HUGE_VAL;
    return std::max(magnitude_of(atom.left), magnitude_of(atom.right));
  }

  /// What a copy evaluates, if that is a 64-bit expression which fits 32 bits.
  std::optional<Dim> position_at(int value) const {
    const Instruction& instruction = out_.kernel.instructions[value];
    const auto* index = instruction.as<kernel::Index>();
    if (!index || instruction.dtype != DType::I64 || std::isinf(magnitude_of(index->value)))
      return std::nullopt;
    return index->value;
  }

  /// Whether it compares or converts such expressions, which takes half as long in 32 bits.
  bool reads_only_positions(const Instruction& instruction) const {
    using enum ScalarOp;
    return (instruction.applies(Less) || instruction.applies(LessEqual) ||
            instruction.applies(Equal) || instruction.applies(Cast)) &&
           std::ranges::all_of(instruction.operands,
                               [&](int x) { return position_at(x).has_value(); });
  }

  /// The CUDA compiler narrows sums and products by itself, but no other operation.
  int in_32_bits(const Dim& dim) {
    const auto apply = [&](ScalarOp function, int left, int right) {
      return share({Apply{function}, DType::I32, {left, right}});
    };
    for (const Dim::Term& term : dim.terms()) {
      const Atom& atom = *term.factors[0];
      if (!is_compound(atom)) continue;
      const ScalarOp function = atom.kind == Atom::Min        ? ScalarOp::Min
                                : atom.kind == Atom::Max      ? ScalarOp::Max
                                : atom.kind == Atom::Quotient ? ScalarOp::Div
                                                              : ScalarOp::Fmod;
      const int left = in_32_bits(atom.left);
      int value = apply(function, left, in_32_bits(atom.right));
      if (term.coefficient != 1) value = apply(ScalarOp::Mul, value, in_32_bits(term.coefficient));
      const Dim rest = dim - Dim(term);
      return rest == 0 ? value : apply(ScalarOp::Add, value, in_32_bits(rest));
    }
    return share({kernel::Index{dim}, DType::I32});
  }

  /// A division takes ten times a product's instructions. A product in float32 is already closer
  /// than a 16-bit quotient needs.
  std::optional<double> reciprocal_for(const Instruction& instruction) const {
    if (!instruction.applies(ScalarOp::Div) || !is_narrow_float(instruction.dtype))
      return std::nullopt;
    const auto* divisor = terms_.instructions[instruction.operands[1]].as<kernel::Literal>();
    if (!divisor || !std::isnormal(static_cast<float>(1 / divisor->value))) return std::nullopt;
    return 1 / divisor->value;
  }

  std::vector<int> copy_load(int value) {
    const Instruction& load = terms_.instructions[value];
    std::vector<Request> requests;
    const std::vector<int> numbers = mapped(scores_, [&](int score) {
      const Request own{localise(*load.expression(), score), guard_of(load, score), score};
      if (!find_request(requests, own.offset, own.guard)) requests.push_back(own);
      return static_cast<int>(find_request(requests, own.offset, own.guard) - requests.data());
    });
    for (Request& first : requests) {
      if (!first.value) add_vector(value, widest_vector(load, requests, first));
    }
    return mapped(numbers, [&](int number) { return requests[number].value.value(); });
  }

  static Request* find_request(std::vector<Request>& requests, const Dim& offset, int guard) {
    const auto found = std::ranges::find_if(
        requests, [&](const Request& x) { return x.guard == guard && x.offset == offset; });
    return found == requests.end() ? nullptr : &*found;
  }

  Dim count_of(const Instruction& load) const {
    return terms_.inputs[load.as<kernel::Load>()->input]->type.count();
  }

  /// It is aligned, and so lies within the tensor if its first element does. That element has its
  /// least key, so the vector is needed only where that key exists.
  std::vector<Request*> widest_vector(const Instruction& load, std::vector<Request>& requests,
                                      Request& first) const {
    std::vector<Request*> run = {&first};
    while (std::ssize(run) < kVectorBytes / size_of(load.dtype)) {
      Request* next = find_request(requests, first.offset + std::ssize(run), first.guard);
      if (!next || next->value || column_of(next->score) < column_of(first.score)) break;
      run.push_back(next);
    }
    size_t width = 1;
    const auto is_aligned = [&](int64_t unit) {
      return exact_div(first.offset, unit) && exact_div(count_of(load), unit);
    };
    while (2 * width <= run.size() && is_aligned(2 * width)) width *= 2;
    run.resize(width);
    return run;
  }

  void add_vector(int value, const std::vector<Request*>& elements) {
    const Instruction& load = terms_.instructions[value];
    const Request& first = *elements[0];
    const bool is_safe = !varies_by_key_[value] ||
                         (is_nonnegative(first.offset) && is_less(first.offset, count_of(load)));
    const int guard = is_safe ? first.guard : and_key_exists(first.guard, first.score);
    Dim irregular = irregular_part(first.offset);
    if (irregular != 0) irregular += first.offset.offset();
    if (std::isinf(magnitude_of(irregular))) irregular = 0;
    const int base = share({kernel::Index{first.offset - irregular}, DType::I64});
    const int offset = in_32_bits(irregular);
    const bool varies = varies_by_block_[base] || varies_by_block_[offset] ||
                        (guard != kNoGuard && varies_by_block_[guard]);
    const int width = static_cast<int>(elements.size());
    for (int element = 0; element < width; ++element) {
      elements[element]->value = append({kernel::Literal{0}, load.dtype});
      out_.places.back() = {static_cast<int>(out_.loads.size()), element};
      varies_by_block_.back() = varies;
    }
    out_.loads.push_back({load.as<kernel::Load>()->input, width, base, offset, guard, varies,
                          varies_by_query_[value]});
  }

  int append(const Instruction& instruction) {
    varies_by_block_.push_back(depends_on(instruction, block_, varies_by_block_));
    out_.kernel.instructions.push_back(instruction);
    out_.places.emplace_back();
    return static_cast<int>(out_.places.size()) - 1;
  }

  /// Only the copies of one instruction are searched. The CUDA compiler merges any other twins.
  int share(const Instruction& instruction) {
    const std::vector<Instruction>& all = out_.kernel.instructions;
    const auto found = std::find(all.begin() + first_to_share_, all.end(), instruction);
    return found == all.end() ? append(instruction) : static_cast<int>(found - all.begin());
  }

  FragmentTerms& out_;
  const kernel::Kernel& terms_;
  Dim queries_, keys_, key_, block_, first_key_;
  int alignment_;  // A block starts at a multiple of this.
  std::vector<int> scores_;
  std::vector<std::vector<int>> copies_;               // Of each instruction, for each score.
  std::vector<bool> varies_by_key_, varies_by_query_;  // For each instruction.
  std::vector<bool> varies_by_block_;                  // For each copy.
  int first_to_share_ = 0;
};

}  // namespace

FragmentTerms::FragmentTerms(const kernel::Kernel& terms, const Shape& shape, int block_n)
    : block_n(block_n) {
  // With more, a prefetch would spill. What all queries share is the likeliest to be in L1 anyway.
  constexpr int kMostRegisters = 72;
  Unroller(*this, terms, shape, block_n).run();
  wanted_registers = prefetched_registers();
  if (wanted_registers <= kMostRegisters) return;
  for (VectorLoad& load : loads) load.is_prefetched = load.varies_by_query;
  if (prefetched_registers() <= kMostRegisters) return;
  for (VectorLoad& load : loads) load.is_prefetched = false;
}

std::vector<std::string> FragmentTerms::variable_names() {
  return {"at.batch", "at.head", "", "", "at.queries[0]", "at.queries[1]", "at.block", "at.lane"};
}

int FragmentTerms::prefetched_registers() const {
  std::vector<int> results;
  for (const std::vector<int>& terms : scores) results = joined(std::move(results), terms);
  std::set<int> held;
  for (const int value : kernel.needed_by(results, true)) {
    if (places[value] && loads[places[value]->load].is_prefetched) held.insert(places[value]->load);
  }
  int count = 0;
  for (const int number : held) {
    const VectorLoad& load = loads[number];
    count += std::max(load.width * size_of(kernel.inputs[load.input]->dtype()) / 4, 1);
  }
  return count;
}

}  // namespace kiln::cuda
