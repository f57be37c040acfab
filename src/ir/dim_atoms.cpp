// Making atoms, and interning the large ones.

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "ir/dim.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/limits.h"

namespace kiln {
namespace {

/// The sizes of ordinary models stay below these, and so are always spelled out.
constexpr int kHeaviestAtom = 48, kMostTerms = 4;

/// The interned atoms that are alive, in all programs.
class InternTable {
 public:
  static InternTable& instance() {
    static auto* const table = new InternTable;  // Never destroyed, as any thread may hold atoms.
    return *table;
  }

  AtomPtr intern(Atom atom) {
    // It is made before the lock and so ends after it, since its deleter takes the same lock.
    const std::shared_ptr<Atom> fresh(new Atom(std::move(atom)), [this](const Atom* dying) {
      forget(dying);
      delete dying;
    });
    const std::scoped_lock lock(mutex_);
    for (auto [entry, end] = by_hash_.equal_range(fresh->hash); entry != end; ++entry) {
      const Atom& old = *entry->second.address;
      if (old.kind != fresh->kind || old.left != fresh->left || old.right != fresh->right) continue;
      if (AtomPtr alive = entry->second.owner.lock()) return alive;
    }
    fresh->serial = ++last_serial_;
    fresh->weight = 1;
    by_hash_.emplace(fresh->hash, Entry{fresh.get(), fresh});
    return fresh;
  }

 private:
  struct Entry {
    const Atom* address;
    std::weak_ptr<const Atom> owner;
  };

  void forget(const Atom* atom) {
    const std::scoped_lock lock(mutex_);
    const auto [first, last] = by_hash_.equal_range(atom->hash);
    const auto own =
        std::find_if(first, last, [&](const auto& entry) { return entry.second.address == atom; });
    if (own != last) by_hash_.erase(own);
  }

  std::mutex mutex_;
  std::unordered_multimap<uint64_t, Entry> by_hash_;
  int64_t last_serial_ = 0;
};

void add_operand(Atom& atom, const Dim& operand) {
  atom.hash = mix(atom.hash, operand.hash());
  for (const Dim::Term& term : operand.terms()) {
    for (const AtomPtr& factor : term.factors) {
      atom.weight = std::min(atom.weight + factor->weight, kHeaviestAtom + 1);
      atom.height = std::max(atom.height, factor->height + 1);
      atom.has_index |= factor->has_index;
      atom.has_device_size |= factor->has_device_size;
    }
  }
}

}  // namespace

Dim make_atom(Atom atom) {
  atom.hash = mix(mix(0, atom.kind), atom.id);
  atom.has_index = atom.kind == Atom::Index;
  add_operand(atom, atom.left);
  add_operand(atom, atom.right);
  if (atom.height > limits::kSizeNesting)
    reject("a size is computed from others in more than {} steps", limits::kSizeNesting);
  // The host evaluates an interned atom, so it can hold nothing that only a kernel knows.
  if (atom.has_index || atom.has_device_size || atom.weight <= kHeaviestAtom)
    return Dim(std::make_shared<Atom>(std::move(atom)));
  return Dim(InternTable::instance().intern(std::move(atom)));
}

Dim condensed(const Dim& size) {
  // Bounds that are inputs give every axis a short sum, and the product of those would be long.
  const auto is_signed = [](const Atom& x) { return x.kind == Atom::Size && !x.nonnegative; };
  if (size.terms().size() > 1 && size.mentions(is_signed, Dim::Interned::Skip))
    return make_atom({Atom::Max, 0, size, 0});
  if (size.terms().size() <= kMostTerms) return size;
  const Dim whole = make_atom({Atom::Max, 0, size, 0});
  return whole.atom()->is_interned() ? whole : size;
}

}  // namespace kiln
