// Rings of shared-memory stages.
#pragma once

#include "common/ptx.cuh"
#include "common/ring.h"

namespace humming {

// One thread's view of a ring that bulk copies fill. Each stage has a *full* barrier, which counts the producers and
// their bytes, and after it an *empty* one, which counts the consumers' threads. One lane for each warp
// would be no faster, and compute-sanitizer's racecheck could not follow it.
template <int kBarriersAt, class Shape = const RingShape&>
class BulkRing {
 public:
  HUMMING_DEVICE explicit BulkRing(const RingShape& shape, uint32_t base = ptx::shared_base())
      : shape_(shape), base_(base) {}

  // Called by a whole warp.
  HUMMING_DEVICE void init_barriers(int producers, int consumers) const {
    const int lane = ptx::lane_index();
    if (lane < 2 * shape_.stages) ptx::init_barrier(full_barrier() + 8 * lane, lane % 2 ? consumers : producers);
  }

  HUMMING_DEVICE int stage() const { return stage_; }
  HUMMING_DEVICE uint32_t data() const { return base_ + shape_.data_at + stage_ * shape_.stage_bytes; }
  HUMMING_DEVICE uint32_t full_barrier() const { return base_ + kBarriersAt + 16 * stage_; }
  HUMMING_DEVICE uint32_t empty_barrier() const { return full_barrier() + 8; }

  HUMMING_DEVICE void wait_until_full() const { ptx::wait_for_phase(full_barrier(), phase_); }

  // A fresh barrier reports its previous phase as done, so the producer's first lap does not wait.
  HUMMING_DEVICE void wait_until_empty() const { ptx::wait_for_phase(empty_barrier(), phase_ ^ 1); }

  HUMMING_DEVICE void advance() {
    if (++stage_ == shape_.stages) stage_ = 0, phase_ ^= 1;
  }

 private:
  Shape shape_;
  const uint32_t base_;
  int stage_ = 0, phase_ = 0;
};

using WeightRing = BulkRing<kWeightBarriersAt>;

}  // namespace humming
