#pragma once

#include "generate/batch.h"
#include "generate/compiled_step.h"
#include "generate/kv_cache.h"

namespace kiln::generate {

/// Runs batches on one compiled step, with a KV cache of its types. Two steps may be in flight.
class StepRunner {
 public:
  StepRunner(std::shared_ptr<const CompiledStep> compiled, Backend& backend,
             CacheAllowance& allowance, WideNodes& wide_nodes);
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;
  ~StepRunner();

  const CompiledStep& compiled() const { return *compiled_; }
  Session& session() const { return *stepper_; }
  KvCache& cache() { return cache_; }
  bool is_on_gpu() const { return stepper_->device() != kHost; }

  void queue(const Batch& batch);
  /// Waits for that step alone, and gives the token that it has sampled for each of its rows.
  Extents await_tokens(const Batch& batch);
  /// Of one of those rows. No later step must have been queued.
  Job::Logits logits(int64_t row);

  /// Waits for all the steps, and forgets their errors.
  void drain();
  /// Whether float16 has overflowed in the steps that are done, since the last call.
  bool take_overflow() { return compiled_->checks_overflow && stepper_->take_overflow(); }

 private:
  Extents sizes_for(const Batch& batch) const;
  void reserve(Tensor& tensor, DType dtype, Extents shape);

  std::shared_ptr<const CompiledStep> compiled_;
  Backend& backend_;
  WideNodes& wide_nodes_;
  /// One queue takes the steps, and the other fetches their results without waiting for later ones.
  std::unique_ptr<Session> stepper_, reader_;
  KvCache cache_;
  Tensor ring_, description_, logits_;
};

}  // namespace kiln::generate
